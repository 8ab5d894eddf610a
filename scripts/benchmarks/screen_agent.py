"""An agent for the `agents` benchmark. It sends its last screenshots with the `openai` client."""

import base64
import io
import random

from openai import OpenAI
from PIL import Image, ImageDraw

CALLS, WINDOW, SIZE = 10, 5, (1280, 720)


def screenshot(seed: int) -> str:
    """A page of text beside a small photograph, as a data URL."""
    rng, page = random.Random(seed), Image.new("RGB", SIZE, "white")
    for top in range(0, SIZE[1], 16):
        ImageDraw.Draw(page).text((8, top), rng.randbytes(70).hex(" "), "black")
    page.paste(Image.frombytes("RGB", (160, 160), rng.randbytes(160 * 160 * 3)))
    page.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def agent(model: str, screens: str, new_screens: bool) -> float:
    """`screens` is a file with a data URL on each line. Gives how many replies it got."""
    with open(screens) as file:  # noqa: PTH123
        urls = file.read().split()
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    client, replies = OpenAI(max_retries=0), 0
    messages = [{"role": "user", "content": [part]} for part in parts[:WINDOW]]
    for number in range(CALLS):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        replies += bool(reply.content)
        messages += [{"role": "assistant", "content": reply.content}]
        messages += [
            {"role": "user", "content": [parts[WINDOW + number]] if new_screens else "Go."}
        ]
        shown = [message for message in messages if isinstance(message["content"], list)]
        for message in shown[:-WINDOW]:
            message["content"] = "[image omitted]"
    return replies
