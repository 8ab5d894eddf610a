"""The prompts of a group's episodes, where what `reset` gave may make them differ."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

import numpy as np

from rlvlm.chat.observations import Encoded
from rlvlm.env.stored_images import StoredImage, StoredObservation
from rlvlm.episode import Episode, Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.data.engine import DataEngine
from rlvlm.workers.roles import Roles


@dataclass
class _Prompt:
    number: int
    #: What `reset` gave.
    opening: StoredObservation
    encoded: Encoded | BadRow | None = None


class GroupPrompts:
    """Episodes whose `reset` gave the same observation get the same prompt, encoded once."""

    def __init__(self, group: Group, group_number: int, roles: Roles, spec: ModelSpec) -> None:
        """`group_number` tells the group from all others of the run."""
        assert roles.env
        self.group, self.group_number, self.spec, self._data = group, group_number, spec, roles.data
        #: The node whose environments it uses.
        self.node = roles.env.node_of(group_number)
        #: Those that its episodes have left in files there.
        self.images_to_delete: list[StoredImage] = []
        self._prompts: dict[tuple, _Prompt] = {}
        self._encoding: dict[tuple, asyncio.Lock] = {}

    async def prompt_for(self, opening: StoredObservation) -> tuple[int, Encoded | BadRow]:
        """The prompt's number in the group, and the prompt."""
        key = tuple(item if isinstance(item, str) else (item.size, item.digest) for item in opening)
        prompt = self._prompts.setdefault(key, _Prompt(len(self._prompts), opening))
        async with self._encoding.setdefault(key, asyncio.Lock()):
            if prompt.encoded is None and opening:
                prompt.encoded = await self._encode(DataEngine.opened_prompt, opening)
            elif prompt.encoded is None:
                prompt.encoded = Encoded(self.group.prompt, [])
        return prompt.number, prompt.encoded

    async def share_their_start(self, prompt_numbers: Sequence[int | None]) -> None:
        """Sets the group's prompt, once its episodes have ended. Each had the prompt of its number.

        Where those differ, their common start becomes the group's prompt, and each episode begins
        with the rest of its own.
        """
        group, prompts = self.group, [*self._prompts.values()]
        wholes = {p.number: p.encoded.segment for p in prompts if isinstance(p.encoded, Encoded)}
        if len(wholes) < 2:
            group.prompt = next(iter(wholes.values()), group.prompt)
            return
        with_the_rows_own = [group.prompt, *wholes.values()]
        length = len(commonprefix([prompt.ids.tolist() for prompt in with_the_rows_own]))
        text = commonprefix([prompt.text for prompt in with_the_rows_own])
        head = await self._encode(DataEngine.prompt_head, length)
        for number, whole in wholes.items():
            tail = await self._encode(DataEngine.prompt_tail, prompts[number].opening, length)
            pairs = zip(group.episodes, prompt_numbers, strict=True)
            episodes = [episode for episode, used in pairs if used == number and episode.turns]
            if isinstance(head, BadRow) or isinstance(tail, BadRow):
                _discard(episodes, f"reset: {head if isinstance(head, BadRow) else tail}")
                continue
            self._split_features(whole, head.segment, tail.segment)
            rest = replace(
                tail.segment, text=whole.text[len(text) :], for_teacher=whole.for_teacher
            )
            for episode in episodes:
                episode.segments.insert(0, replace(rest))
        if isinstance(head, Encoded):
            group.prompt = replace(head.segment, text=text)

    def delete_images(self) -> None:
        if self.images_to_delete:
            self._data.send(
                self._data.worker_on(self.node), DataEngine.delete, self.images_to_delete
            )

    async def _encode(self, method: Callable[..., Any], *args: Any) -> Encoded | BadRow:
        result = await self._data.encode(self.node, method, self.group.full_row, *args)
        assert result is not None
        return result

    def _split_features(self, whole: Segment, head: Segment, tail: Segment) -> None:
        if whole.features:
            in_head = int(np.isin(head.ids, self.spec.media_ids).sum())
            head.features = head.features or whole.features._replace(rows=slice(in_head))
            tail.features = whole.features._replace(rows=slice(in_head, None))


def _discard(episodes: list[Episode], cause: str) -> None:
    for episode in episodes:
        assert episode.record
        episode.segments, episode.routes, episode.record.failure = [], [], cause
