"""Draws batches of `data.train`, and keeps the position in the data that a checkpoint records."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from PIL import Image

from rlvlm.data.media.images import load_image
from rlvlm.data.rows import Row
from rlvlm.episode import Group
from rlvlm.errors import UserError
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.sources.mixture import DataPosition, Mixture, entries_of_groups
from rlvlm.trainer.sources.prompts import PreparedPrompt
from rlvlm.trainer.storage.checkpoint_format import Progress, WeightChanges
from rlvlm.workers.data.client import DataClient


@dataclass(eq=False, repr=False)
class DrawnRow(Mapping[str, Any]):
    """A row of `data.train`. It reads like the dict in its file, and is already tokenised."""

    prompt: PreparedPrompt
    row_source: "RowSource"
    #: The position in the data after this row's batch.
    data_position: DataPosition
    #: What the loop has replaced, with `row | changes`.
    changes: dict[str, Any] = field(default_factory=dict)
    #: The same, with `with_images`.
    new_images: list[Image.Image] = field(default_factory=list)

    def __getitem__(self, column: str) -> Any:
        return self._record[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._record)

    def __len__(self) -> int:
        return len(self._record)

    def __repr__(self) -> str:
        return repr(self._record)

    def __or__(self, changes: Mapping[str, Any]) -> "DrawnRow":
        return replace(self, changes={**self.changes, **changes})

    def images(self) -> list[Image.Image]:
        """Decoded, in the prompt's order, however the file stores or names them."""
        data = self.row_source.data
        return [load_image(image, data.settings) for image in self.read(data.supervised).images]

    def with_images(self, images: Sequence[Image.Image]) -> "DrawnRow":
        """The same row with others in their places, one for each."""
        if len(images) != (count := len(self.read(self.row_source.data.supervised).images)):
            raise UserError(f"with_images got {len(images)} images, and the row has {count}.")
        if not all(isinstance(image, Image.Image) for image in images):
            raise UserError("with_images takes a list of PIL images.")
        return replace(self, new_images=[*images])

    @property
    def is_changed(self) -> bool:
        return bool(self.changes or self.new_images)

    def read(self, as_demonstration: bool) -> Row:
        """As its file's rows are read, so that relative paths start from that file's folder."""
        rows = self.row_source.data.rows
        row = rows.read_as(self.prompt.group.row, self._record, as_demonstration)
        return replace(row, images=[*self.new_images]) if self.new_images else row

    @cached_property
    def _record(self) -> dict[str, Any]:
        return self.row_source.data.rows.record(self.prompt.group.row) | self.changes


class RowSource:
    """A checkpoint records the position after the last batch whose groups the loop has taken.

    So a resumed run draws again any batch that was drawn ahead.
    """

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        workers: DataClient,
        start: Progress,
        weight_changes: WeightChanges = (),
    ) -> None:
        self.trainer, self.data = settings.trainer, inputs.data["data.train"]
        self.mixture = Mixture(settings, inputs, workers, start, weight_changes)
        #: Metrics on the rows that were dropped as solved.
        self.metrics: dict[str, float] = {}
        #: The positions after the last batch that was drawn, and after the last that was used.
        self._last_drawn = self._used = self.mixture.data_position()
        self._is_last_batch_claimed = True

    async def draw(self, replacing: Sequence[Group] = ()) -> list[DrawnRow]:
        """The next rows. They run out only if `trainer.steps` is null.

        In a mixture, rows that are `replacing` groups come from those groups' entries.
        """
        if replacing and self.mixture.weights:
            rows = await self.mixture.take_from(Counter(entries_of_groups(replacing)))
        else:
            rows = await self.mixture.take()
        self._last_drawn, self._is_last_batch_claimed = self.mixture.data_position(), False
        return [DrawnRow(drawn, self, self._last_drawn) for drawn in rows]

    def claim_position(self, rows: Sequence[Any]) -> DataPosition:
        """The data position that a checkpoint may record once these rows are sampled.

        Rows that a loop has copied into plain dicts carry no position. They get the last draw's,
        which only one call may claim, so that a later call with other rows doesn't get it too.
        """
        positions = [row.data_position for row in rows if self.has_drawn(row)]
        if not positions and not self._is_last_batch_claimed:
            positions = [self._last_drawn]
        if self._last_drawn in positions:
            self._is_last_batch_claimed = True
        return max(positions, key=lambda data_position: data_position.position, default=self._used)

    def has_drawn(self, row: Any) -> bool:
        """A row from before a restart doesn't count."""
        return isinstance(row, DrawnRow) and row.row_source is self

    def use(self, data_position: DataPosition) -> None:
        self._used = max(
            self._used, data_position, key=lambda data_position: data_position.position
        )

    def note_rewards(self, groups: list[Group]) -> None:
        self.metrics = self.mixture.solved.note(groups)

    def progress(self, step: int) -> Progress:
        return Progress(step, self._used.position, self.mixture.state_at(self._used))

    @property
    def epochs_used(self) -> float:
        return self._used.position / len(self.data.rows)

    async def expected_steps(self, done: int) -> int:
        """A run of so many epochs gets shorter as rows are skipped or sampled again."""
        position = self._used.position
        if position == self._last_drawn.position and await self.mixture.exhausted():
            return done
        rows = (self.trainer.epochs or 1) * len(self.data.rows)
        steps, rows_used = (done, position) if position else (1, self.trainer.prompts_per_step)
        return max(math.ceil(rows * steps / rows_used), done + 1)
