"""An agent for the `agents` benchmark. It sends its last screenshots with the `openai` client."""

import base64
import io
import random
from pathlib import Path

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
    """`screens` is a folder with a data URL in each file. Gives how many replies it got."""

    def shown(number: int) -> dict:
        url = Path(screens, str(number)).read_text()
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}

    client, replies, messages = OpenAI(max_retries=0), 0, [*map(shown, range(WINDOW))]
    for number in range(CALLS):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        replies += bool(reply.content)
        messages.append({"role": "assistant", "content": reply.content})
        if new_screens:
            messages.append(shown(WINDOW + number))
            oldest = next(message for message in messages if isinstance(message["content"], list))
            oldest["content"] = "[image omitted]"
        else:
            messages.append({"role": "user", "content": "Go on."})
    return replies
