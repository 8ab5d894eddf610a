"""Many batches of prompts, sampled as one stream and handed back in their order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.trainer.sources.round import Scoring
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.group import RolloutGroup
from rlvlm.workers.rollout.stream import RequestStream


def scored_in_order(
    batches: Iterable[list[Group]], sampling: Sampling, rollout: RolloutGroup, scorer: Scorer
) -> Generator[list[Group], None, None]:
    """Gives each batch with its rewards and without its media. The engines never wait for one."""
    waiting: deque[Scoring] = deque()
    owners: dict[int, tuple[Scoring, int]] = {}

    def requests() -> Iterator[Request]:
        for groups in batches:
            waiting.append(scoring := Scoring(groups, scorer))
            for index, group in enumerate(groups):
                request = Request(group.prompt, sampling, group.seed, group.row)
                owners[request.id] = scoring, index
                yield request

    def oldest() -> list[Group]:
        with rollout.supervisor.timer.phase("reward"):
            # The last batch may be a single completion, whose failure shouldn't end a run.
            return waiting.popleft().collect(forgiving=True)

    with closing(RequestStream(rollout, requests()).finished()) as finished:
        for key, episodes in finished:
            scoring, index = owners.pop(key)
            group = scoring.groups[index]
            # A slow group may keep many later ones waiting for their turn.
            group.episodes, group.prompt.media, group.prompt.raw_media = episodes, None, None
            scoring.submit(index)
            while waiting and waiting[0].done():
                yield oldest()
    while waiting:
        yield oldest()
