"""Has the data workers encode a group's prompts and observations, each distinct one once."""

import asyncio
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import replace
from typing import Any, Self

from xxhash import xxh3_128_digest

from rlvlm.chat.conversation import Message, ToolResult
from rlvlm.chat.observations import Encoded, ReplyPlace
from rlvlm.data.rows import Row
from rlvlm.env.context import RowPart, row_items
from rlvlm.env.stored_images import StoredImage, images_in
from rlvlm.episode import Group
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.data.engine import DataEngine
from rlvlm.workers.roles import Roles

#: None is a result that has too many tokens.
Result = Encoded | BadRow | None


class GroupEncodings:
    """Episodes that are shown the same get the same segment, and so one copy of its pixels."""

    def __init__(self, group: Group, group_number: int, roles: Roles, spec: ModelSpec) -> None:
        """`group_number` tells the group from all others of the run."""
        assert roles.env
        self.group, self.group_number, self.spec, self._data = group, group_number, spec, roles.data
        self.row: Row = group.full_row
        #: The node whose environments it uses.
        self.node = roles.env.node_of(group_number)
        #: Those that its episodes have left in files there.
        self.images_to_delete: list[StoredImage] = []
        #: The row's messages, as contexts hold them. A prefill counts as part of the first reply.
        self.row_messages = row_items(self.row)
        if self.row_messages[-1]["role"] == "assistant":
            self.row_messages.pop()
        prefix = group.columns.get("completion_prefix", "")
        as_prepared = Encoded(group.prompt, [], prefix)
        self._results: dict[Hashable, Result] = {
            ((_key(self.row_messages), True, 0), None): as_prepared
        }
        self._locks: dict[Hashable, asyncio.Lock] = {}
        self._for_agents: dict[str, Self] = {}

    def for_agent(self, template_options: dict[str, Any]) -> Self:
        """The encodings of an agent's calls that have these options, such as the same tools."""
        if (key := repr(template_options)) not in self._for_agents:
            made = self._for_agents[key] = copy(self)
            made.row = replace(self._bare_row(), agent_options=template_options)
            made._results, made._locks, made._for_agents = {}, {}, {}
        return self._for_agents[key]

    async def prompt(
        self,
        messages: list[Message],
        max_tokens: int | None,
        has_prefill: bool = True,
        cut_ids: int = 0,
    ) -> Result:
        """With no `max_tokens`, it must fit `data.max_prompt_tokens`.

        `cut_ids` is the `replaces_ids` of the reply that follows it.
        """
        key = _key(messages), has_prefill, cut_ids
        if isinstance(known := self._results.get((key, None)), Encoded):
            return known
        arguments = self.row, messages, max_tokens, has_prefill, cut_ids
        return await self._once((key, max_tokens), self.node, DataEngine.prompt, *arguments)

    async def observation(
        self,
        messages: list[Message],
        last_id: int,
        max_tokens: int,
        keeps_files: bool,
        cut_ids: int = 0,
    ) -> Result:
        """The messages between two replies, of which the first ended in `last_id`."""
        results = [*map(_as_result, messages)]
        items = [item for result in results for item in result.observation]
        row = self.row if any(isinstance(item, RowPart) for item in items) else self._bare_row()
        # Only an end token changes what follows it.
        key = _key(messages), last_id if last_id in self.spec.end_ids else None, max_tokens, cut_ids
        node = self.node if images_in(items) else None
        arguments = row, results, last_id, max_tokens, cut_ids, keeps_files
        return await self._once(key, node, DataEngine.observation, *arguments)

    async def reply(self, message: Message, prefix: str) -> Result:
        """One that the policy didn't sample like this. The template has written `prefix`."""
        key = _key([message]), prefix
        return await self._once(key, None, DataEngine.reply, self._bare_row(), message, prefix)

    async def agents_reply(self, message: Message, place: ReplyPlace) -> Result:
        key = _key([message]), place
        return await self._once(key, None, DataEngine.agents_reply, self.row, message, place)

    async def encoding_error(self, result: ToolResult, last_id: int, tokens: int) -> BadRow | None:
        """Why the model can't be shown this one result, if it can't."""
        worker, method = self._data.worker_on(self.node), DataEngine.encoding_error
        return await self._data.send(
            worker, method, self._bare_row(), result, last_id, tokens
        ).result()

    def delete_images(self) -> None:
        if self.images_to_delete:
            worker = self._data.worker_on(self.node)
            self._data.send(worker, DataEngine.delete, self.images_to_delete)

    def _bare_row(self) -> Row:
        """For when only its template options are needed."""
        return replace(self.row, images=[], videos=[])

    async def _once(
        self, key: Hashable, node: str | None, method: Callable[..., Any], *args: Any
    ) -> Result:
        if key not in self._results:
            async with self._locks.setdefault(key, asyncio.Lock()):
                if key not in self._results:
                    self._results[key] = await self._data.encode(node, method, *args)
                    del self._locks[key]
        return self._results[key]


def content_key(items: list[Any]) -> tuple:
    return tuple((i.size, i.digest) if isinstance(i, StoredImage) else i for i in items)


def content_digest(items: list[Any]) -> bytes:
    return xxh3_128_digest(ascii(content_key(items)).encode())


def _key(messages: list[Message]) -> tuple:
    return tuple(
        (repr({**message, "content": None}), content_key(message["content"]))
        for message in messages
    )


def _as_result(message: Message) -> ToolResult:
    if message["role"] == "tool":
        return ToolResult(message["content"], message.get("name") or "tool")
    return ToolResult(message["content"], role=message["role"])
