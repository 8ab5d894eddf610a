"""What each benchmark trains on. rlvlm and TRL read the same files."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rlvlm.data.readers.drawn import drawn_rows

ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("red", "blue", "green", "circle", "square", "line", "small", "large")


@dataclass(frozen=True)
class Work:
    model: str
    #: `image`, `video` or `text`.
    kind: str
    completion_tokens: int
    #: For text. With media, the processor decides.
    prompt_tokens: int = 0
    processor: dict[str, Any] = field(default_factory=dict)
    prompts: int = 2
    n: int = 8
    #: Each has `completion_tokens`. Between two comes what this class of `environments` gives.
    turns: int = 1
    environment: str = ""
    #: Whether the tower and its projector are left untrained.
    frozen: bool = False

    def write_rows(self, folder: Path) -> Path:
        rows = self._text_rows() if self.kind == "text" else self._drawn_rows(folder)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / "rows.jsonl"

    def _drawn_rows(self, folder: Path) -> list[dict[str, Any]]:
        """The rows with one question, so that every prompt has the same length."""
        name, suffix = ("circles", "png") if self.kind == "image" else ("clips", "mp4")
        rows, column = drawn_rows(f"drawn:{name}@train", "data.train"), f"{self.kind}s"
        rows = [row for row in rows if row["prompt"] == rows[0]["prompt"]][:200]
        for index, row in enumerate(rows):
            (path := folder / f"{index}.{suffix}").write_bytes(row[column][0])
            row[column] = [str(path)]
        return rows

    def _text_rows(self) -> list[dict[str, Any]]:
        """Each word is one token."""
        chat = [{"role": "user", "content": "Continue:"}]
        tokenizer, rng = AutoTokenizer.from_pretrained(self.model), random.Random(0)
        taken = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        texts = (" ".join(rng.choices(WORDS, k=self.prompt_tokens - taken)) for _ in range(200))
        return [{"prompt": f"Continue: {text}", "answer": 0} for text in texts]


WORKS = {
    "image": Work(SMOLVLM, "image", 32, processor=ONE_TILE),
    "frozen": Work(SMOLVLM, "image", 32, processor=ONE_TILE, frozen=True),
    "long": Work(SMOLVLM, "image", 256, processor=ONE_TILE),
    "turns": Work(SMOLVLM, "image", 12, processor=ONE_TILE, turns=3, environment="Hints"),
    "text": Work(SMOLLM, "text", 64, prompt_tokens=512),
    "video": Work("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "video", 32, processor=ONE_TILE),
}
