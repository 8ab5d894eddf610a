"""The one way from a prompt to a scored group. Every command and loop uses it."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from rlvlm.episode import Episode, Group
from rlvlm.rewards.extras import StepInfo
from rlvlm.settings import Sampling, Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.playing.agent_notes import AgentNotes
from rlvlm.trainer.playing.agents import AgentPlayer
from rlvlm.trainer.playing.counts import PlayCounts
from rlvlm.trainer.playing.encodings import GroupEncodings
from rlvlm.trainer.playing.episodes import EpisodePlayer
from rlvlm.trainer.playing.scoring import call_group_rewards, finish_scoring
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.storage.failures import Incident
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.replica import fraction_of_replica
from rlvlm.workers.runtime.event_loop import cancel, together
from rlvlm.workers.user_code.scorer import Graded

#: In a validation, the prompts that are under way are this multiple of what the replicas hold.
STREAM_DEPTH = 1.5


@dataclass
class PlayOptions:
    """What the groups of one batch have in common."""

    sampling: Sampling
    #: The step that reward functions are told of.
    step_info: StepInfo = StepInfo()
    #: Whether they may be trained on, and so need frozen log-probs, routes and features.
    for_training: bool = False
    counts: PlayCounts = field(default_factory=PlayCounts)


class Player:
    def __init__(self, settings: Settings, inputs: Inputs, roles: Roles) -> None:
        self.settings, self.inputs, self.roles = settings, inputs, roles
        #: Gets each batch's step, its failures, and whether it is a validation's.
        self.on_failures: Callable[[int, list[Incident], bool], None] = lambda *_: None
        self._group_numbers = itertools.count()
        self._agent_notes = AgentNotes(roles.placement.log_folder)

    async def play(
        self,
        group: Group,
        options: PlayOptions,
        columns: Sequence[str],
        on_sampled: Callable[[Group], None],
        replica_fraction: float = 0.0,
    ) -> Graded | None:
        """Samples the group, and calls its rewards. If split, frozen models run beside those."""
        try:
            await self.sample(group, options, replica_fraction)
        finally:
            on_sampled(group)
        scoring = call_group_rewards(group, self.inputs.scorer, columns, options.step_info)
        frozen_models = self.roles.frozen_on_own_gpus if options.for_training else []
        graded, *_ = await together(
            [scoring, *(model.add_frozen_log_probs(group) for model in frozen_models)]
        )
        return graded

    async def sample(
        self, group: Group, options: PlayOptions, replica_fraction: float = 0.0
    ) -> None:
        """Gives the group its episodes. Only `play_stream` gives a `replica_fraction`."""
        group.sampling = options.sampling
        if self.roles.env:
            await self.roles.env.play(
                group, self._group_numbers, lambda n: self._play_episodes(group, n, options)
            )
            return
        request = Request(group.prompt, options.sampling, group.seed, group.row)
        request.for_training = options.for_training
        group.episodes = await self.roles.rollout.sample(request, replica_fraction)
        options.counts.episodes += len(group.episodes)
        for episode in group.episodes:
            options.counts.add_turn([group.prompt], episode.segments[0])

    async def play_batch(
        self,
        groups: list[Group],
        options: PlayOptions,
        on_sampled: Callable[[Group], None] = lambda _: None,
    ) -> list[Group]:
        """Plays the groups side by side, so that one is scored while others are still sampled."""
        columns = _columns_of(groups)
        results = await together(self.play(group, options, columns, on_sampled) for group in groups)
        await self._finish(groups, results, options, is_validation=False)
        return groups

    async def play_stream(
        self, prompts: PromptStream, options: PlayOptions, on_batch: Callable[[list[Group]], None]
    ) -> None:
        """Plays more prompts than memory could hold at once. One that ends makes room for the next.

        `on_batch` gets each of the stream's batches in order, scored and without its media.
        """
        rollout, has_gpus = self.roles.rollout, self.roles.placement.has_gpus
        room = _Room(STREAM_DEPTH * len(rollout.workers))
        batches: asyncio.Queue[tuple[list[Group], list[asyncio.Task]] | None] = asyncio.Queue()
        playing: set[asyncio.Task] = set()

        async def start(group: Group, columns: Sequence[str]) -> asyncio.Task:
            replica_fraction = fraction_of_replica(options.sampling.n, group.prompt, has_gpus)
            await room.take(replica_fraction)

            def on_sampled(group: Group) -> None:
                _drop_media(group)  # A slow group may keep many later ones waiting to be written.
                room.give_back(replica_fraction)

            playing.add(
                task := asyncio.create_task(
                    self.play(group, options, columns, on_sampled, replica_fraction)
                )
            )
            return task

        async def start_all() -> None:
            # Timing decides when an episode's next turn comes, so no replica waits for those.
            with nullcontext() if self.roles.env else rollout.stream():
                while drawn := await prompts.take():
                    # The same seeds each time, so that figures differ only by the model.
                    groups = [row.seeded(self.settings.trainer.seed, "validation") for row in drawn]
                    del drawn
                    columns = _columns_of(groups)
                    batches.put_nowait((groups, [await start(group, columns) for group in groups]))
            batches.put_nowait(None)

        async def finish_all() -> None:
            while batch := await batches.get():
                groups, tasks = batch
                results = await together(tasks)
                playing.difference_update(tasks)
                # The last batch may be a single completion, whose failure shouldn't end a run.
                await self._finish(groups, results, options, is_validation=True)
                on_batch(groups)

        try:
            await together([start_all(), finish_all()])
        finally:
            await cancel(playing)

    async def _finish(
        self,
        groups: list[Group],
        results: list[Graded | None],
        options: PlayOptions,
        is_validation: bool,
    ) -> None:
        def record(incidents: list[Incident]) -> None:
            self.on_failures(options.step_info.step, incidents, is_validation)

        await finish_scoring(groups, results, self.inputs.scorer, record, is_validation)

    async def _play_episodes(self, group: Group, number: int, options: PlayOptions) -> None:
        encodings = GroupEncodings(group, number, self.roles, self.inputs.spec)
        sampling, counts = options.sampling, options.counts
        shared = self.settings, self.roles, encodings, sampling, options.for_training, counts

        async def play(index: int) -> Episode:
            if self.settings.env.has_agent:
                episode = await AgentPlayer(*shared, index, self.inputs, self._agent_notes).play()
            else:
                episode = await EpisodePlayer(*shared, index).play()
            counts.episodes += 1
            return episode

        try:
            group.episodes = await together(map(play, range(sampling.n)))
        finally:
            encodings.delete_images()
        _share_the_prompt(group)


class _Room:
    """A semaphore whose holders take fractions of it, for one waiter at a time."""

    def __init__(self, size: float) -> None:
        self._free, self._freed = size, asyncio.Event()

    async def take(self, fraction: float) -> None:
        while self._free <= 0:
            self._freed.clear()
            await self._freed.wait()
        self._free -= fraction

    def give_back(self, fraction: float) -> None:
        self._free += fraction
        self._freed.set()


def _columns_of(groups: Sequence[Group]) -> list[str]:
    return [*dict.fromkeys(name for group in groups for name in group.columns)]


def _share_the_prompt(group: Group) -> None:
    """If `reset` or an agent gave all the episodes the same, that is their group's prompt."""
    prompts = {id(episode.prompt): episode.prompt for episode in group.episodes if episode.prompt}
    if len(prompts) == 1:
        (group.prompt,) = prompts.values()
        for episode in group.episodes:
            episode.prompt = None
        from_prompt = [e for e in group.episodes if e.routes and 0 not in e.contexts]
        for episode in from_prompt[1:]:  # The prompt's routes are needed only once.
            episode.routes[0] = episode.routes[0].since(len(group.prompt.ids))


def _drop_media(group: Group) -> None:
    for segment in group.all_segments():
        segment.media = segment.raw_media = segment.for_teacher = None
