"""Turns the rows that a loop gives into groups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlvlm.data.readers.sources import open_rows
from rlvlm.data.rows import Row
from rlvlm.episode import Episode, Group, Segment
from rlvlm.errors import BadRow, UserError
from rlvlm.settings import Settings
from rlvlm.trainer.sources.prompts import PreparedPrompt
from rlvlm.trainer.sources.row_source import DrawnRow
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.event_loop import together


class ParsedRow(NamedTuple):
    """A row that has yet to be tokenised, with the `data_source` and `entry` of its group."""

    row: Row
    data_source: str
    entry: int | None = None


def read_rows(
    rows: Sequence[Any], settings: Settings, as_demonstrations: bool
) -> list[PreparedPrompt | ParsedRow]:
    """A row that the session has drawn is ready. A dict is read as a data file's row would be."""

    def is_ready(row: Any) -> bool:
        is_unchanged = isinstance(row, DrawnRow) and not row.is_changed
        return is_unchanged and as_demonstrations == row.row_source.data.supervised

    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UserError(f"rows[{number}] is {row!r:.60}, not a dict.")
    if all(map(is_ready, rows)):
        return [row.prompt for row in rows]
    may_be_blank = settings.env.makes_prompts and not as_demonstrations
    records = [dict(row) for row in rows]
    table = open_rows(records, settings.data, "rows", may_be_blank, as_demonstrations)
    parsed: list[PreparedPrompt | ParsedRow] = []
    for number, row in enumerate(rows):
        try:
            if is_ready(row):
                parsed.append(row.prompt)
            elif isinstance(row, DrawnRow):
                edited = row.read(as_demonstrations)
                data_source = row.row_source.data.rows.source_of(edited.index, edited.columns)
                parsed.append(ParsedRow(edited, data_source, row.prompt.group.entry))
            else:
                given = table[number]
                parsed.append(ParsedRow(given, str(given.columns.get("data_source") or "rows")))
        except BadRow as error:
            raise UserError(f"rows[{number}]: {error}") from None
    return parsed


async def prepare_rows(
    rows: Sequence[PreparedPrompt | ParsedRow], roles: Roles
) -> list[PreparedPrompt]:
    async def prepare(number: int, parsed: PreparedPrompt | ParsedRow) -> PreparedPrompt:
        if isinstance(parsed, PreparedPrompt):
            return parsed
        group = await roles.data.wait_for_row(roles.data.submit_row(parsed.row))
        if isinstance(group, BadRow):
            raise UserError(f"rows[{number}]: {group}")
        group.full_row = parsed.row
        group.data_source, group.entry = parsed.data_source, parsed.entry
        return PreparedPrompt(group)

    return await together(prepare(number, row) for number, row in enumerate(rows))


def require_room_for_media(
    rows: Sequence[PreparedPrompt | ParsedRow], settings: Settings, roles: Roles
) -> None:
    """vLLM is started for at most so many images and videos in a prompt."""
    if settings.env.has_agent:  # Each of its calls is checked instead.
        return
    for number, parsed in enumerate(rows):
        if isinstance(parsed, PreparedPrompt):
            continue
        counts = {"image": len(parsed.row.images), "video": len(parsed.row.videos)}
        for kind, count in counts.items():
            if (most := roles.rollout.media_limit(kind)) is not None and count > most:
                raise UserError(
                    f"rows[{number}] has {count} {kind}s, and vLLM was started for {most}. "
                    f"Set rollout.engine_kwargs.limit_mm_per_prompt.{kind}."
                )


def merged(groups: Sequence[Group], number: int) -> Group:
    """Demonstrations of one prompt, as one group. `number` is their list's place in `rows`."""
    first = groups[0]
    for group in groups[1:]:
        same_ids = np.array_equal(group.prompt.ids, first.prompt.ids)
        if not (same_ids and _prompt_media(group) == _prompt_media(first)):
            raise UserError(f"rows[{number}] is a list, and so one group, but its prompts differ.")
    # Copies, so that a loop can set their advantages and still demonstrate the same row again.
    episodes = [
        _with_prompt(e, group.prompt, first.prompt) for group in groups for e in group.episodes
    ]
    return replace(first, episodes=episodes)


def with_prompts(groups: Sequence[Group], prompts: Sequence[PreparedPrompt]) -> list[Group]:
    """The same episodes, after other prompts."""
    changed = []
    for number, (group, prompt) in enumerate(zip(groups, prompts, strict=True)):
        if any(episode.record and episode.record.opening for episode in group.episodes):
            raise UserError(
                f"groups[{number}] can't be given another prompt, since its own holds what an "
                "environment's `reset` gave."
            )
        new, episodes = prompt.group.prompt, []
        for episode in group.episodes:
            if any(context[0] is not group.prompt for context in episode.contexts.values()):
                raise UserError(
                    f"groups[{number}] can't be given another prompt, since some of its turns saw "
                    "a changed form of its own."
                )
            episodes.append(
                replace(_with_prompt(episode, group.prompt, new), routes=[], frozen_log_probs={})
            )
        changed.append(replace(group, prompt=new, episodes=episodes))
    return changed


def _with_prompt(episode: Episode, old: Segment, new: Segment) -> Episode:
    """A copy, whose contexts have the new prompt in place of the old one."""
    contexts = {
        place: [new if segment is old else segment for segment in context]
        for place, context in episode.contexts.items()
    }
    return replace(episode, contexts=contexts)


def _prompt_media(group: Group) -> tuple[list[Any], ...]:
    row: Row = group.full_row
    parts = [part["type"] for turn in row.messages[: row.taught[0]] for part in turn["content"]]
    images, videos = parts.count("image"), parts.count("video")
    return row.images[:images], row.image_options[:images], row.videos[:videos]
