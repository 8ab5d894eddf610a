"""What is sampled and trained: a group is a prompt and n episodes, each a list of segments."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Segment:
    """Consecutive ids, all sampled or all supplied. Ray carries NumPy's arrays without a copy."""

    #: (tokens,), with media placeholders expanded.
    ids: np.ndarray
    #: As the model sees it, with one placeholder for each image or video.
    text: str = ""
    #: Whether the policy chose these ids.
    sampled: bool = False
    #: A value for each id, such as `rollout_log_probs`, by its name in `batch.TOKEN_FIELDS`.
    values: dict[str, np.ndarray] = field(default_factory=dict)
    #: How many steps had trained the weights that sampled it.
    version: int | None = None
    #: (tokens, axes). None for text that simply follows what came before it.
    positions: np.ndarray | None = None
    #: The processor's tensors. The driver holds only a Ray reference to them.
    media: Any = None
    #: Unexpanded ids and decoded media, for vLLM's own processor. Also a Ray reference.
    raw_media: Any = None


@dataclass
class Episode:
    """All that follows the prompt. A single-turn completion is an episode of one segment."""

    segments: list[Segment]
    #: Whether it hit the token limit.
    truncated: bool = False
    #: None until it is scored, and if no function gave it a score.
    reward: float | None = None
    reward_parts: dict[str, float | None] = field(default_factory=dict)

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([segment.ids for segment in self.segments])

    @property
    def text(self) -> str:
        return "\n".join(segment.text for segment in self.segments if segment.sampled)


@dataclass
class Group:
    #: The position in the data, from 0.
    row: int
    prompt: Segment
    #: The prompt as the data has it, which is what rewards get.
    data_prompt: str | list[dict[str, Any]]
    #: The row's other columns, and the sizes of its images.
    columns: dict[str, Any]
    seed: int = 0
    episodes: list[Episode] = field(default_factory=list)
    #: The files of the row's images, if they all have one.
    image_paths: list[str] = field(default_factory=list)
