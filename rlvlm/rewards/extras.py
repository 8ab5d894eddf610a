"""What a reward function gets only if it names it: pictures, the conversation and the step."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import Parameter
from typing import TYPE_CHECKING, Any, NamedTuple

from rlvlm.env.snapshots import restored
from rlvlm.settings.data import DataSettings

if TYPE_CHECKING:  # The settings import this file, and `gpu-check` may lack Pillow.
    from PIL import Image

    from rlvlm.data.rows import Row
    from rlvlm.rewards.conventions import RewardRequest

PICTURES = ("images", "videos", "image_paths")
#: Each is a list with an item per completion.
LISTS = (*PICTURES, "messages", "step", "environments")
#: Each is one object, as in TRL.
OBJECTS = ("trainer_state", "log_metric", "log_extra")


class TrainerState(NamedTuple):
    """The fields of transformers' class that say how far a run has come."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


class StepInfo(NamedTuple):
    #: The step being trained, from 1, or in validation the last that was.
    step: int = 0
    trainer_state: TrainerState = TrainerState()


class Server(NamedTuple):
    """A judge that the run serves itself."""

    url: str
    key: str
    model: str
    #: Whether requests would only wait in its queue, with their deadlines running.
    is_slow: bool


@dataclass
class Pictures:
    """A row's media. It travels undecoded, and is decoded once for all of a group."""

    row: "Row"
    settings: DataSettings

    @cached_property
    def images(self) -> "list[Image.Image]":
        from rlvlm.data.media.images import load_image  # Here, so that most processes start fast.

        return [load_image(image, self.settings) for image in self.row.images]

    @cached_property
    def videos(self) -> "list[list[Image.Image]]":
        """Each is the frames that the model saw."""
        if not self.row.videos:
            return []
        from PIL import Image

        from rlvlm.data.media.video import load_video

        videos = (load_video(video, self.settings) for video in self.row.videos)
        return [[Image.fromarray(frame) for frame in video.frames] for video in videos]

    @property
    def image_paths(self) -> list[str | None]:
        return [image if isinstance(image, str) else None for image in self.row.images]


@dataclass
class Log:
    """Takes what one call gives to TRL's two logging functions."""

    count: int
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """TRL adds later calls to the same column, so a function may log one value at a time."""
        listed = values.tolist() if hasattr(values, "tolist") else values
        self.columns.setdefault(str(column), []).extend(map(_plain, listed))

    def extra(self, index: int) -> dict[str, Any]:
        """A completion's own value, or all of them if there isn't one for each."""
        columns = self.columns.items()
        return {
            name: column[index] if len(column) == self.count else column for name, column in columns
        }


def wanted_by(parameters: Mapping[str, Parameter], constants: Sequence[Any]) -> set[str]:
    """`constants` are those in its code, among which are the keys that it reads from `**kwargs`.

    A parameter with a default such as `step=0.5` is the function's own option.
    """
    named = {
        n
        for n, parameter in parameters.items()
        if not isinstance(parameter.default, int | float | str)
    }
    keys = {name for name in (*OBJECTS, "environments") if name in constants}
    return named & {*LISTS, *OBJECTS} | keys


def extras_for(wanted: set[str], group: "RewardRequest", log: Log) -> dict[str, Any]:
    """A column of the data wins. Those that hold media are never among them."""
    count, pictures = len(group.completions), group.pictures
    copies = group.environments or [None] * count
    makers: dict[str, Callable[[], Any]] = {
        "messages": group.conversations,
        "step": lambda: [group.step_info.step] * count,
        "environments": lambda: [copy and restored(copy) for copy in copies],
        "trainer_state": lambda: group.step_info.trainer_state,
        "log_metric": lambda: log.log_metric,
        "log_extra": lambda: log.log_extra,
    }
    names = sorted(wanted - group.columns.keys())
    return {
        name: makers[name]()
        if name in makers
        else [getattr(pictures, name) if pictures else []] * count
        for name in names
    }


def _plain(value: Any) -> Any:
    """The driver can't unpickle the classes of a user's file."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (bool, int, float, type(None)) else str(value)
