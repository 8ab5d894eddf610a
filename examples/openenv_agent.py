"""Plays one episode on the OpenEnv server whose URL is its argument. It is for `env.command`."""

import json
import sys

from openai import OpenAI
from openenv import GenericEnvClient

row, client = json.load(sys.stdin), OpenAI()
messages, reward = [], 0.0
with GenericEnvClient(base_url=sys.argv[1]) as env:
    result = env.reset(seed=row["seed"])
    for _ in range(8):  # At most env.max_turns.
        messages.append({"role": "user", "content": result.observation["text"]})
        reply = client.chat.completions.create(model="policy", messages=messages)
        messages.append(reply.choices[0].message)
        result = env.step({"message": reply.choices[0].message.content or ""})
        reward += result.reward or 0.0
        if result.done:
            break
print(reward)
