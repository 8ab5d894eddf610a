"""A group's episodes, which are played side by side and share as much of a prompt as they can."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from hashlib import sha256
from os.path import commonprefix

import numpy as np

from rlvlm.chat.observations import Encoded, ObservationEncoder
from rlvlm.env.observations import Observation
from rlvlm.episode import Group
from rlvlm.errors import BadRow
from rlvlm.settings import Sampling
from rlvlm.workers.env.episodes import EpisodePlay
from rlvlm.workers.env.player import Player
from rlvlm.workers.env.tasks import until


@dataclass
class _Prompt:
    number: int
    opening: Observation
    encoded: Future[Encoded | BadRow] = field(default_factory=Future)


class GroupPlay:
    """Starts at once. When it is `done`, the group has its episodes."""

    def __init__(
        self, player: Player, group: Group, sampling: Sampling, trained: bool = False
    ) -> None:
        """Only episodes that will be `trained` on ask for their routes."""
        self.player, self.group, self.done = player, group, False
        self._prompts: dict[tuple, _Prompt] = {}
        number, self._left = next(player.numbers), sampling.n
        self._plays = [
            EpisodePlay(player, group, sampling, number, i, trained) for i in range(sampling.n)
        ]
        self._tasks = [player.tasks.start(self._play(play)) for play in self._plays]

    def abandon(self) -> None:
        for task in self._tasks:
            self.player.tasks.cancel(task)

    async def _play(self, play: EpisodePlay) -> None:
        await play.play(self._prompt_for)
        self._left -= 1
        if not self._left:
            await self._share()
            self.group.episodes = [play.episode for play in self._plays]
            for episode in [own for own in self.group.episodes if own.routes][1:]:
                episode.routes[0] = episode.routes[0].since(len(self.group.prompt.ids))
            self.done = True
            self._prompts, self._plays, self._tasks = {}, [], []  # They hold media.

    async def _prompt_for(self, opening: Observation) -> tuple[int, Encoded | BadRow]:
        key = tuple(
            item if isinstance(item, str) else (item.size, sha256(item.tobytes()).digest())
            for item in opening
        )
        if key not in self._prompts:
            prompt = self._prompts[key] = _Prompt(len(self._prompts), opening)
            encoded = Encoded(self.group.prompt, [])
            if opening:
                encoded = await self.player.encode(
                    ObservationEncoder.opened, self.group.source, opening
                )
            prompt.encoded.set_result(encoded)
        return self._prompts[key].number, await until(self._prompts[key].encoded)

    async def _share(self) -> None:
        """Where the prompts differ, their common start is the group's, and each episode begins
        with the rest of its own."""
        group, encode = self.group, self.player.encode
        made = {
            prompt.number: (prompt, prompt.encoded.result()) for prompt in self._prompts.values()
        }
        wholes = {n: own.segment for n, (_, own) in made.items() if isinstance(own, Encoded)}
        if len(wholes) < 2:
            group.prompt = next(iter(wholes.values()), group.prompt)
            return
        every = [group.prompt, *wholes.values()]
        length = len(commonprefix([own.ids.tolist() for own in every]))
        text = commonprefix([own.text for own in every])
        head = await encode(ObservationEncoder.head, group.source, length)
        for number, whole in wholes.items():
            tail = await encode(
                ObservationEncoder.tail, group.source, made[number][0].opening, length
            )
            if whole.features and isinstance(head, Encoded) and isinstance(tail, Encoded):
                count = int(np.isin(head.segment.ids, self.player.env.spec.media_ids).sum())
                head.segment.features = head.segment.features or whole.features._replace(
                    rows=slice(count)
                )
                tail.segment.features = whole.features._replace(rows=slice(count, None))
            for play in (play for play in self._plays if play.prompt_number == number):
                if not play.episode.turns:
                    continue
                if isinstance(head, Encoded) and isinstance(tail, Encoded):
                    play.episode.segments.insert(
                        0,
                        replace(
                            tail.segment,
                            text=whole.text[len(text) :],
                            for_teacher=whole.for_teacher,
                        ),
                    )
                else:
                    cause = tail if isinstance(head, Encoded) else head
                    play.episode.segments, play.episode.routes = [], []
                    play.record.failure = f"reset: {cause}"
        if isinstance(head, Encoded):
            group.prompt = replace(head.segment, text=text)
