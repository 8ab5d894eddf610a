"""Plays one task of the verifiers taskset that is its argument. It is for `env.command`."""

import asyncio
import json
import os
import sys

import verifiers.v1 as vf


async def play(row):
    # Keep `max_turns` at or below env.max_turns, or a long episode loses its reward.
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}, "max_turns": 8}
    config = vf.resolve_env_config({"taskset": {"id": sys.argv[1]}, "agent": agent})
    env = vf.load_environment(config)
    task = next(iter(env.taskset.skip(row["task"])))
    url = os.environ["OPENAI_BASE_URL"]
    client = vf.EvalClientConfig(base_url=url, api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(task, vf.ModelContext("policy", client))
    if not episode.ok:
        sys.exit(str(episode.last_error or episode.traces[0].last_error))
    return episode.traces[0].reward


print(asyncio.run(play(json.load(sys.stdin))))
