"""Many batches of prompts, sampled as one stream and handed back in their order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.trainer.sources.round import Sampler
from rlvlm.trainer.sources.scoring import Scoring
from rlvlm.workers.env.player import Player
from rlvlm.workers.env.stream import played
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.stream import RequestStream


def scored_in_order(
    batches: Iterable[list[Group]], sampling: Sampling, sampler: Sampler, scorer: Scorer
) -> Generator[list[Group], None, None]:
    """Gives each batch with its rewards and without its media. The engines never wait for one."""
    waiting: deque[Scoring] = deque()
    owners: dict[int, tuple[Scoring, int]] = {}

    def supply() -> Iterator[Group]:
        for groups in batches:
            waiting.append(scoring := Scoring(groups, scorer))
            for index, group in enumerate(groups):
                owners[id(group)] = scoring, index
                yield group

    def oldest() -> list[Group]:
        with sampler.supervisor.timer.phase("reward"):
            # The last batch may be a single completion, whose failure shouldn't end a run.
            return waiting.popleft().collect(forgiving=True)

    if isinstance(sampler, Player):
        stream = played(supply(), sampling, sampler)
    else:
        stream = _sampled(supply(), sampling, sampler)
    with closing(stream):
        for group in stream:
            scoring, index = owners.pop(id(group))
            # A slow group may keep many later ones waiting for their turn.
            for segment in (group.prompt, *(s for e in group.episodes for s in e.segments)):
                segment.media = segment.raw_media = None
            scoring.submit(index)
            while waiting and waiting[0].done():
                yield oldest()
    while waiting:
        yield oldest()


def _sampled(
    groups: Iterator[Group], sampling: Sampling, rollout: RolloutClient
) -> Generator[Group, None, None]:
    owners: dict[int, Group] = {}

    def requests() -> Iterator[Request]:
        for group in groups:
            request = Request(group.prompt, sampling, group.seed, group.row)
            owners[request.id] = group
            yield request

    with closing(RequestStream(rollout, requests()).finished()) as finished:
        for key, episodes in finished:
            owners[key].episodes = episodes
            yield owners.pop(key)
