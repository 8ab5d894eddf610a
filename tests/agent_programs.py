"""Agents as users write them. Nothing here imports rlvlm or torch."""

import base64
import io
import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
from openai import OpenAI
from PIL import Image

PLACE = {"type": "object", "properties": {"place": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PLACE}}]
CALLS = 5


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def text_part(text):
    return {"type": "text", "text": text}


def user(*items):
    parts = [text_part(item) if isinstance(item, str) else image_part(item) for item in items]
    return {"role": "user", "content": parts}


def screen(*seed):
    pixels = random.Random(repr(seed)).randbytes(4 * 4 * 3)
    return Image.frombytes("RGB", (4, 4), pixels).resize((32, 32), Image.Resampling.BILINEAR)


def score(text):
    return zlib.crc32(text.encode()) % 100 / 100


class LosesResponses(httpx2.HTTPTransport):
    """Every first try is answered, but the answer never arrives."""

    def handle_request(self, request):
        response = super().handle_request(request)
        if request.headers["x-stainless-retry-count"] != "0":
            return response
        response.read()
        return httpx2.Response(503, headers={"retry-after-ms": "1"})


def streamed(client, **request):
    message, calls = {"role": "assistant", "content": ""}, {}
    for chunk in client.chat.completions.create(stream=True, **request):
        delta = chunk.choices[0].delta
        message["content"] += delta.content or ""
        for part in delta.tool_calls or ():
            function = {"name": part.function.name, "arguments": part.function.arguments}
            calls[part.index] = {"id": part.id, "type": "function", "function": function}
    return message | ({"tool_calls": [*calls.values()]} if calls else {})


def demanding(prompt, images, model, notes):
    """It streams, sends images, calls tools, retries, trims and asks two subagents at once.

    It leaves what it sent and got in a file of `notes` that is named after its reward.
    """
    client, log = OpenAI(http_client=httpx2.Client(transport=LosesResponses())), []

    def ask(messages, **more):
        reply = streamed(client, model=model, messages=messages, temperature=0.3, **more)
        log.append(json.loads(json.dumps({"messages": messages, "reply": reply})))
        return reply

    messages = [{"role": "system", "content": "Be brief."}, user(*images, prompt)]
    for turn in range(CALLS - 2):
        messages.append(reply := ask(messages, tools=TOOLS))
        for call in reply.get("tool_calls", []):
            place = json.loads(call["function"]["arguments"])["place"]
            call["function"]["arguments"] = f'{{ "place" :{place}.0}}'
            content = [text_part(f"Place {place}:"), image_part(screen(place))]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        if "tool_calls" not in reply:
            messages.append(user(screen(reply["content"]), f"Screen {turn}."))
        if turn == 1:
            messages[3]["content"] = "Forgotten."
            messages[2]["content"] += " (edited)"
    asides = [[user(screen("aside"), "Describe it.")], [*messages[:3], user("And then?")]]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda aside: ask(aside, tools=TOOLS[: len(aside) - 1]), asides))
    reward = random.random()
    Path(notes, f"{reward!r}.json").write_text(json.dumps(log))
    return reward


class Game:
    def reset(self, seed):
        self.turn = 0
        return ["Start.", screen(seed)]

    def step(self, text):
        self.turn += 1
        return [screen(text), f"Turn {self.turn}."], score(text), self.turn == 3


def play_game(prompt, seed, base_url, api_key, model, keeps=None):
    """`Game`, with its loop on the agent's side. It may keep only the last few images."""
    client, game, total, done = OpenAI(base_url=base_url, api_key=api_key), Game(), 0, False
    messages = [user(prompt, *game.reset(seed))]
    while not done:
        shown = [(m["content"], n) for m in messages[::2] for n in range(len(m["content"]))]
        shown = [(parts, n) for parts, n in shown if parts[n]["type"] == "image_url"]
        for parts, number in shown[:-keeps] if keeps else ():
            parts[number] = text_part("[image omitted]")
        message = client.chat.completions.create(model=model, messages=messages).choices[0].message
        observation, reward, done = game.step(message.content)
        messages += [message, user(*observation)]
        total += reward
    return total


def appending(prompt, tools, has_images):
    """It sends each reply back as the client gave it, until one has no call."""
    client, messages = OpenAI(), [{"role": "user", "content": prompt}]
    while True:
        reply = client.chat.completions.create(model="any", messages=messages, tools=tools)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return float(message.content == "Done.")
        for call in reversed(message.tool_calls):
            assert json.loads(call.function.arguments).keys() == {"q", "on"}
            content = [text_part(call.function.arguments)]
            content += [image_part(screen(len(messages)))] if has_images else []
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
