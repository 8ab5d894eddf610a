"""An agent that reads a tiny label: it asks the model where to look, and shows that place enlarged.

It knows nothing of rlvlm, and talks to whichever server OPENAI_BASE_URL names.

    rlvlm train recipe=agent                     # trains the model that it talks to
    python examples/label_agent.py picture.png   # runs it on any server
"""

import base64
import io
import re
import sys

from openai import OpenAI
from PIL import Image

FIRST = "Read the label that has the circle's color. Which color do you want to zoom in on?"
SECOND = "What number is written here? Answer with a number."
#: The centre of each label, in a picture of 1,024 px.
LABELS = {"red": (128, 128), "blue": (896, 128), "green": (128, 896), "orange": (896, 896)}

client = OpenAI()


def ask(model: str, messages: list, image: Image.Image, question: str) -> str:
    """Adds the question and the model's reply to the conversation."""
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    messages.append({"role": "user", "content": parts})
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=4)
    text = reply.choices[0].message.content or ""
    messages.append({"role": "assistant", "content": text})
    return text


def read_label(image: Image.Image, model: str) -> str | None:
    messages: list = []
    choice = ask(model, messages, image, FIRST).lower()
    named = [centre for colour, centre in LABELS.items() if colour in choice]
    if len(named) != 1:
        return None
    ((x, y),) = named
    label = image.crop((x - 10, y - 10, x + 10, y + 10))
    return ask(model, messages, label.resize((256, 256), Image.Resampling.BICUBIC), SECOND)


def solve(image: Image.Image, answer: int, model: str) -> float:
    """One episode of training. `image` and `answer` are the row's, and the result is the reward."""
    return float(re.findall(r"\d+", read_label(image, model) or "") == [str(answer)])


if __name__ == "__main__":
    served = sys.argv[2] if len(sys.argv) > 2 else client.models.list().data[0].id
    print(read_label(Image.open(sys.argv[1]).convert("RGB"), served))
