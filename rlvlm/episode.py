"""What is sampled and trained: a group is a prompt and n episodes, each a list of segments."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

NO_IDS = np.zeros(0, np.int32)


class VisionFeatures(NamedTuple):
    """Where the features are that a frozen tower made of a segment's media, in the rollout."""

    #: A Ray reference to arrays, by their keys.
    arrays: Any
    key: tuple[int, int]


class Picture(NamedTuple):
    """The least that a tower can run by itself: an image, a tile, or a video's time step."""

    #: A hash of its pixels. It is negative, and so unlike any token's id.
    key: int
    #: The span of its segment's ids, from its first placeholder to its last.
    start: int
    end: int
    #: Its placeholders, counted among all those of its segment.
    placeholders: range
    #: Its place in what `split_media` gives for its segment's media.
    part: int
    #: How many images it counts as. Of an image's tiles, only the last counts.
    image_count: int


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
    #: How many steps had trained the weights that sampled it, or the oldest, if they changed.
    version: int | None = None
    #: (tokens, axes), counted from 0. Only a prompt and an observation with media have them.
    positions: np.ndarray | None = None
    #: The processor's tensors. The driver holds only a Ray reference to them.
    media: Any = None
    #: What vLLM takes: `media` itself, or unexpanded ids and decoded media for its own processor.
    raw_media: Any = None
    #: The same prompt or observation, from the teacher's own processor.
    for_teacher: "Segment | None" = None
    #: With these, training needs neither the media nor the tower.
    features: VisionFeatures | None = None
    #: Those of its media, in order.
    pictures: tuple[Picture, ...] = ()
    #: A hash of each of its images as it was given, in a run whose episodes have several turns.
    image_digests: tuple[bytes, ...] = ()

    def keyed_ids(self) -> np.ndarray:
        """Ids that differ if the pixels do: a picture's key replaces its first placeholder."""
        ids = self.ids.astype(np.int64)
        for picture in self.pictures:
            ids[picture.start] = picture.key
        return ids


def shared_segments(one: list[Segment], other: list[Segment]) -> int:
    """How many of their first segments are the same."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a is not b), min(len(one), len(other)))


class Call(NamedTuple):
    """A turn of the policy, and all that it saw."""

    context: list[Segment]
    turn: Segment


class Branch(NamedTuple):
    """Consecutive calls, of which each sees the one before it whole. They form one sequence."""

    #: The first call's context.
    context: list[Segment]
    #: The places in `Episode.segments` that follow it, from the first turn to the last.
    places: range


@dataclass
class Routes:
    """The experts that consecutive tokens went to, when the rollout fed them to a MoE model."""

    #: The first token's place, counted from the start of its call's context.
    start: int
    #: (tokens, MoE layers, k).
    experts: np.ndarray

    @property
    def end(self) -> int:
        return self.start + len(self.experts)

    def since(self, start: int) -> "Routes":
        """It is a copy if it leaves any out, which frees them."""
        if start <= self.start:
            return self
        return Routes(start, self.experts[start - self.start :].copy())


@dataclass
class AgentRecord:
    """What only an episode of a user's own agent has."""

    #: Those of its first call, which stand in the place of its row's.
    first_messages: list[dict[str, Any]] = field(default_factory=list)
    #: What each call changed that didn't go on from an earlier one, by its number from 0.
    rewrites: dict[int, str] = field(default_factory=dict)
    #: Calls whose reply it didn't wait for.
    abandoned: int = 0
    #: The error for a limit of the run's that ended it before it could give a reward.
    stopped_by: str | None = None


@dataclass
class Record:
    """What happened between the policy and its tools, its environment or its agent."""

    #: The turns after the prompt. An image is a part that gives its size.
    messages: list[dict[str, Any]] = field(default_factory=list)
    #: The parts that `reset` added to the last user turn.
    opening: list[dict[str, Any]] = field(default_factory=list)
    #: A small JPEG of each image in `opening` and `messages`, in base 64.
    thumbnails: list[str] = field(default_factory=list)
    #: For each of those, its digest as in `Segment.image_digests`.
    image_digests: list[bytes] = field(default_factory=list)
    #: The sum of what `step` and `get_reward` gave.
    reward: float | None = None
    #: What `step` gave for each turn, or 0.
    step_rewards: list[float] = field(default_factory=list)
    #: For each turn, a hash of the observation that came just before it.
    observed: list[bytes] = field(default_factory=list)
    #: Calls that failed, and calls that ran out of time.
    errors: int = 0
    timeouts: int = 0
    #: Why the environment or a tool's process couldn't finish the episode.
    failure: str | None = None
    #: The same for `close`, after which it keeps its score.
    close_failure: str | None = None
    #: What its tools raised, each as `name: cause`. The model saw those, and the episode went on.
    tool_errors: list[str] = field(default_factory=list)
    #: For those and for its failures, by their text, where the user's code had raised.
    tracebacks: dict[str, str] = field(default_factory=dict)
    #: The environment as it ended, pickled, if a reward function asks for it.
    environment: bytes | None = None
    #: What built-in rewards grade: the policy's last turn without its calls, and the start that
    #: the chat template gave that turn.
    last_turn: str = ""
    last_turn_prefix: str = ""
    agent: AgentRecord | None = None

    def add_images(self, thumbnails: list[str], segment: Segment) -> None:
        """Those are the segment's last images."""
        if thumbnails:
            self.thumbnails += thumbnails
            self.image_digests += segment.image_digests[-len(thumbnails) :]


@dataclass
class Episode:
    """All that follows the prompt. A single-turn completion is an episode of one segment."""

    #: Its turns and observations as they came, whatever later turns saw of them.
    segments: list[Segment]
    #: Whether a limit on tokens or images cut it off. An earlier turn that was cut doesn't count.
    truncated: bool = False
    #: None until it is scored, and if no function gave it a score.
    reward: float | None = None
    reward_parts: dict[str, float | None] = field(default_factory=dict)
    #: The cause, if something failed that the policy may have brought about. The reward then
    #: follows `reward.on_failure`.
    penalty_cause: str | None = None
    #: What reward functions gave to TRL's `log_metric` for its group, if it is that group's first
    #: with a score, and to `log_extra` for itself.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    #: None for a single completion, which had no tools and no environment.
    record: Record | None = None
    #: One for each turn, if they are replayed. A group's first also covers the prompt.
    routes: list[Routes] = field(default_factory=list)
    #: A user's loop may set it: a number, or one for each sampled token. With None,
    #: `algorithm.advantage` decides.
    advantage: Any = None
    #: What a reference or a teacher has already given each of its tokens, by the batch's field.
    frozen_log_probs: dict[str, np.ndarray] = field(default_factory=dict)
    #: Its own, if what `reset` gave has made it differ from its group's.
    prompt: Segment | None = None
    #: A turn usually sees the last turn's context, that turn, and the observation after it. Here
    #: is the whole context of each that sees anything else, by its place in `segments`.
    contexts: dict[int, list[Segment]] = field(default_factory=dict)

    def branches(self, prompt: Segment) -> Iterator[Branch]:
        """`prompt` is its group's. An episode that forgets nothing is one branch."""
        turns = [place for place, segment in enumerate(self.segments) if segment.sampled]
        if not turns:
            return
        first = last = turns[0]
        context = self.contexts.get(first) or [self.prompt or prompt, *self.segments[:first]]
        for place in turns[1:]:
            if place in self.contexts:
                yield Branch(context, range(first, last + 1))
                context, first = self.contexts[place], place
            last = place
        yield Branch(context, range(first, last + 1))

    def calls(self, prompt: Segment) -> Iterator[Call]:
        for context, places in self.branches(prompt):
            for place in places:
                if self.segments[place].sampled:
                    yield Call(context + self.segments[places.start : place], self.segments[place])

    def longest_branch(self, prompt: Segment) -> int:
        """The most tokens in one of its sequences. `prompt` is its group's."""
        lengths = (
            sum(len(s.ids) for s in (*context, *self.segments[places.start : places.stop]))
            for context, places in self.branches(prompt)
        )
        return max(lengths, default=0)

    @property
    def turn_rewards(self) -> list[float]:
        """What `step` gave for each turn. The last also has the rest of the episode's reward."""
        given = self.record.step_rewards if self.record else []
        rewards = (given + [0.0] * self.turns)[: self.turns]
        if rewards and self.reward is not None:
            rewards[-1] = self.reward - sum(rewards[:-1])
        return rewards

    @property
    def ids(self) -> list[int]:
        """Every id after the prompt. Empty if its environment failed before the first turn."""
        return self.id_array.tolist()

    @property
    def sampled(self) -> list[bool]:
        """For each id, whether the policy chose it."""
        return self.sampled_mask.tolist()

    @property
    def id_array(self) -> np.ndarray:
        """Only to be read, since a single turn's is not a copy."""
        if len(self.segments) == 1:
            return np.ascontiguousarray(self.segments[0].ids, np.int32)
        return np.concatenate([NO_IDS, *(segment.ids for segment in self.segments)], dtype=np.int32)

    @property
    def sampled_mask(self) -> np.ndarray:
        flags = np.array([segment.sampled for segment in self.segments], bool)
        return flags.repeat([len(segment.ids) for segment in self.segments])

    @property
    def turns(self) -> int:
        return sum(segment.sampled for segment in self.segments)

    @property
    def version(self) -> int | None:
        """Of the oldest weights that sampled any of it. None for a demonstration."""
        return min((s.version for s in self.segments if s.version is not None), default=None)

    @property
    def env_failure(self) -> str | None:
        """Why it was not played to its end, whoever was to blame."""
        return self.record.failure if self.record else None

    @property
    def text(self) -> str:
        return "\n".join(segment.text for segment in self.segments if segment.sampled)


@dataclass
class Group:
    #: Its row's position in the data, from 0, as in `rollouts/`.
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
    #: The prompt's turns, as the chat template got them.
    messages: list[dict[str, Any]] = field(default_factory=list)
    #: With `data.weights`, the number of the entry of `data.train` that its row is in.
    #: Without weights it is 0. It is None for a row that a loop gave as a plain dict.
    entry: int | None = None
    #: What it counts under in the metrics: its row's `data_source`, or else its entry's name.
    data_source: str = ""
    #: The `Row` that it was made from.
    full_row: Any = None
    #: The `Sampling` that its episodes were drawn with. None for demonstrations.
    sampling: Any = None

    def all_segments(self) -> list[Segment]:
        """The prompts, turns and observations, in every form that a turn saw, without repeats."""
        segments = [self.prompt]
        for episode in self.episodes:
            segments += [episode.prompt or self.prompt, *episode.segments]
            segments += [segment for context in episode.contexts.values() for segment in context]
        return list({id(segment): segment for segment in segments}.values())

    @property
    def is_informative(self) -> bool:
        """Whether its rewards tell one episode from another."""
        return len({episode.reward for episode in self.episodes} - {None}) > 1

    @property
    def has_informative_turns(self) -> bool:
        """Whether its episodes were paid in different turns, as when some succeeded sooner."""
        scored = (episode for episode in self.episodes if episode.reward is not None)
        paid = {tuple(pair for pair in enumerate(e.turn_rewards) if pair[1]) for e in scored}
        return len(paid) > 1
