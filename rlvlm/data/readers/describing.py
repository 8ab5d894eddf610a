"""Looks at a sample of a table, to say which columns it has and to refuse one that is unusable."""

from typing import Any

from rlvlm.data import extras
from rlvlm.data.cells import holds_media, is_padding
from rlvlm.data.columns import (
    ABSENT,
    INPUTS,
    INSTRUCTION,
    find_columns,
    folded,
    lookup,
    names_for,
    stated_names,
)
from rlvlm.data.media import references
from rlvlm.data.messages import Turn, as_messages, read_turn
from rlvlm.data.readers.tables import Table
from rlvlm.errors import BadRow, UserError
from rlvlm.settings.data import DataSettings

_SAMPLE = 100  # About this many records of each file are read to check its schema.
_MEDIA = ("images", "videos")


def sample_of(table: Table, settings: DataSettings, may_be_blank: bool) -> list[dict[str, Any]]:
    """Records whose columns are clear. Raises UserError if there is none."""
    records, causes = [], []
    # Evenly spaced, because a file often lists one kind of row after another.
    for i in range(0, len(table), max(1, len(table) // _SAMPLE)):
        try:
            find_columns(record := table.record(i), settings.columns, may_be_blank)
            records.append(record)
        except BadRow as error:
            causes.append(error)
    if not records:
        first = f"line {table.lines[0]}" if any(table.lines) else "row 0"
        raise UserError(f"its rows can't be read. At {first}, {causes[0]}.")
    return records


def describe(records: list[dict[str, Any]], settings: DataSettings, may_be_blank: bool) -> str:
    """Says which column fills each role. Raises UserError if the table as a whole is unusable."""
    found = [find_columns(record, settings.columns, may_be_blank) for record in records]
    present = ", ".join(dict.fromkeys(str(name) for record in records for name in record))
    used = {
        role: list(dict.fromkeys(name for names in found if (name := names[role])))
        for role in ("prompt", "images", "videos", "answer")
    }
    if not used["prompt"] and (settings.columns.prompt or not may_be_blank):
        wanted = ", ".join(names_for("prompt", settings.columns))
        raise UserError(
            f"no prompt found in {wanted}. The columns are {present}. "
            "Name the right one with data.columns.prompt."
        )
    for role in ("images", "videos", "answer"):
        for name in (stated := stated_names(role, settings.columns) or []):
            if all(lookup(record, name) is ABSENT for record in records):
                verb = "is" if len(stated) == 1 else "has"
                raise UserError(
                    f"data.columns.{role} {verb} {name!r}, but the columns are {present}."
                )
        if len(stated) > 1:
            used[role] = [" and ".join(stated)]
    if settings.image_path:
        used["images"] = ["data.image_path"]
    chats = [_turns(lookup(record, name)) for record in records for name in used["prompt"]]
    if not (used["images"] or used["videos"] or any(t.slots for chat in chats for t in chat)):
        _refuse_unread_media(records, settings, used)
    if any(chat and chat[-1].role == "assistant" for chat in chats):
        if list(map(folded, used["prompt"])) == ["prompt"]:
            used["prefill"] = ["the last assistant turn"]
        elif not used["answer"] and settings.columns.answer is None:
            used["answer"] = ["the last assistant turn"]
    taken = settings.ignore + [n for role in _MEDIA for n in names_for(role, settings.columns)]
    others = {name for record in records for name in extras.find_extras(record, taken)}
    if INSTRUCTION in map(folded, used["prompt"]):
        columns = {folded(name) for record in records for name in record}
        others |= columns.intersection(INPUTS).difference(settings.ignore)
    used["prompt"] = used["prompt"] or ["from the environment"]
    used["answer"] = used["answer"] or ["none"]
    used["also"] = sorted(others)
    return ", ".join(f"{role}: {' or '.join(names)}" for role, names in used.items() if names)


def _turns(prompt: Any) -> list[Turn]:
    try:
        return [read_turn(message) for message in as_messages(prompt) or []]
    except BadRow:  # The error is reported later, when the row itself is read.
        return []


def _refuse_unread_media(
    records: list[dict[str, Any]], settings: DataSettings, used: dict[str, list[str]]
) -> None:
    """Refuses media in an unrecognised column, whose rows would silently train as text only."""
    if any(stated_names(role, settings.columns) == [] for role in _MEDIA):
        return
    suffixes = references.IMAGE_SUFFIXES + references.VIDEO_SUFFIXES
    taken = {folded(name) for name in used["prompt"] + used["answer"] + settings.ignore}
    found: dict[str, None] = {}
    for record in records:
        for name, value in record.items():
            first = value[0] if isinstance(value, list) and value else value
            is_path = isinstance(first, str) and first.lower().endswith(suffixes)
            if (is_path or holds_media(value)) and not (folded(name) in taken or is_padding(value)):
                found[str(name)] = None
    if len(found) > 1:
        raise UserError(
            f"the columns {', '.join(found)} seem to hold media, but aren't recognised. "
            f"List those to read, as in 'data.columns.images=[{','.join(found)}]' or in "
            "data.columns.videos, or set data.columns.images='' to go without."
        )
    for name in found:
        raise UserError(
            f"the column {name!r} seems to hold media, but its name isn't recognised. "
            f"Set data.columns.images={name} or data.columns.videos={name}, "
            "or data.columns.images='' to go without."
        )
