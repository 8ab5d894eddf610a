"""Turns a record of any recognised schema into a Row."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rlvlm.data import extras, targets
from rlvlm.data.cells import holds_media, is_empty, is_padding, stored_size
from rlvlm.data.columns import ABSENT, find_columns, folded, lookup, names_for
from rlvlm.data.entries import Entry
from rlvlm.data.media import references
from rlvlm.data.messages import (
    CALL_NAMES,
    Turn,
    as_messages,
    mismatch,
    read_turn,
    slots_of,
    to_messages,
)
from rlvlm.data.readers.tables import Table
from rlvlm.data.rows import Options, Row
from rlvlm.data.settings import DataSettings
from rlvlm.data.tool_calls import with_calls
from rlvlm.errors import BadRow, UserError

#: Rewards take these columns by name, so a header such as "Data Source" also gets this spelling.
_REWARD_COLUMNS = ("solution", "ground_truth", "data_source", "reward_model", "extra_info")
_SAMPLE = 100  # About this many records of each file are read to check its schema.


class RowBuilder:
    def __init__(
        self, entry: Entry, settings: DataSettings, may_be_blank: bool, supervised: bool
    ) -> None:
        """A prompt `may_be_blank` if an environment's `reset` can supply it."""
        # Without the sources, which may be the rows themselves: a builder goes to other processes.
        self.entry = replace(entry, path=None)
        self.settings = replace(entry.settings(settings), train=None, val=None)
        self.may_be_blank, self.supervised = may_be_blank, supervised
        self.template, self.image_path = self.settings.templates()

    def build(self, index: int, record: dict[str, Any], folder: Path) -> Row:
        """`folder` is where the record's relative paths start."""
        if cause := self.settings.limits.check_bytes(stored_size(record)):
            raise BadRow(f"the row {cause}")
        names = find_columns(record, self.settings.columns)
        if names["prompt"] is None and not self.may_be_blank:
            wanted = ", ".join(names_for("prompt", self.settings.columns))
            raise BadRow(f"the prompt is missing or empty (looked in {wanted})")

        column, ignored = names["prompt"] or "prompt", self.settings.ignore
        cell = lookup(record, column) if names["prompt"] else ""
        chat = as_messages(cell)
        turns = [read_turn(turn) for turn in chat or [{"role": "user", "content": cell}]]
        written = [_as_written(turn) for turn in turns]
        answer = lookup(record, names["answer"])
        answer = None if answer is ABSENT else answer
        may_be_prefill = folded(column) == "prompt"  # As in TRL.
        if self.supervised:
            added = targets.added_turns(turns, record, answer, may_be_prefill, ignored)
            turns, reply = turns + added, None
        else:
            turns, reply = _parted(turns, may_be_prefill)
        prompt = written[: len(turns)] if chat else str(cell)

        if reply and answer is None and self.settings.columns.answer is None:
            answer = reply.answer
        else:
            reply = None
        columns = self._plain_columns(record, column, written) | {"answer": answer}
        if self.entry.name and is_empty(columns.get("data_source")):
            columns["data_source"] = self.entry.name

        path = self.image_path
        taken = [*filter(None, names.values()), *ignored, *(path.names if path else ())]
        found = extras.find_extras(record, taken)
        turns = self._with_earlier(turns, found)
        extras.refuse_unread(found, [*turns, reply] if reply else turns, ignored)
        if not self.supervised:
            extras.refuse_open_call(reply or turns[-1])
        turns = with_calls(turns)
        taught = targets.taught_turns(turns, added) if self.supervised else ()
        image_cell = path.render(record) if path else lookup(record, names["images"])
        images = self._media(turns, "image", image_cell)
        videos = self._media(turns, "video", lookup(record, names["videos"]))
        counts = {"image": len(images), "video": len(videos)}
        row = Row(
            index=index,
            messages=to_messages(
                turns, counts, self.template, columns, self.may_be_blank, min(taught, default=None)
            ),
            images=[references.reference(image, folder) for image, _ in images],
            image_options=[references.options_of("image", *pair, ignored) for pair in images],
            videos=[references.video_reference(*pair, ignored, folder) for pair in videos],
            answer=answer,
            prompt=prompt,
            columns=columns,
            taught=taught,
        )
        return _bounded(row, self.entry.max_pixels) if self.entry.max_pixels else row

    def _media(self, turns: list[Turn], kind: str, cell: Any) -> list[tuple[Any, dict[str, Any]]]:
        """Pairs each image or video with its part. Empty parts take the cell's items in order."""
        given = [] if cell is ABSENT else references.listed(cell, kind)
        slots = slots_of(turns, kind)
        if not slots:
            return [(item, {}) for item in given]
        inline = [references.payload(slot) for slot in slots]
        if inline == [references.payload(item) for item in given]:  # The cell repeats the parts.
            return list(zip(given, slots, strict=True))
        held = sum(item is not None for item in inline)
        if held + len(given) != len(slots):
            hint = "" if given or held else f". If they are in a column, set data.columns.{kind}s"
            raise BadRow(mismatch(kind, len(slots), held + len(given)) + hint)
        return [
            (given.pop(0) if item is None else item, slot)
            for item, slot in zip(inline, slots, strict=True)
        ]

    def _plain_columns(
        self, record: dict[str, Any], prompt: str, messages: list[dict[str, Any]]
    ) -> dict[str, Any]:
        chosen = self.settings.columns
        media = set(map(folded, names_for("images", chosen) + names_for("videos", chosen)))
        columns = {}
        for name, value in record.items():
            if folded(name) in media or holds_media(value):
                continue
            has_parts = any(isinstance(message["content"], list) for message in messages)
            is_prompt = folded(name) == folded(prompt)
            columns[name] = messages if is_prompt and has_parts else value
            if folded(name) in _REWARD_COLUMNS:
                columns.setdefault(folded(name), value)
        return columns

    def _with_earlier(self, turns: list[Turn], found: dict[str, Any]) -> list[Turn]:
        """Puts the system turn first, and then those of a `history` column."""
        own, turns = (turns[:1], turns[1:]) if turns[0].role == "system" else ([], turns)
        texts = [text for text in map(found.get, extras.SYSTEM) if isinstance(text, str)]
        systems = own + [Turn("system", text) for text in texts]
        if self.settings.system_prompt:
            if own and own[0].slots:
                raise BadRow("data.system_prompt would replace a system turn that holds media")
            systems = [Turn("system", self.settings.system_prompt)]
        if len({turn.text.strip() for turn in systems}) > 1:
            name = next(name for name in extras.SYSTEM if name in found)
            raise extras.unread(name, f"its column {name} differs from its other system prompt")
        return systems[:1] + [read_turn(turn) for turn in extras.history(found)] + turns


def _parted(turns: list[Turn], may_be_prefill: bool) -> tuple[list[Turn], Turn | None]:
    """The prompt's turns, and the assistant's last if that is the answer."""
    reply = turns.pop() if turns[-1].role == "assistant" else None
    roles = [turn.role for turn in turns]
    if "user" not in roles or roles[-1] not in ("user", "tool"):
        raise BadRow("the prompt must end with a user turn or a tool's result, or one answer")
    if not (reply and may_be_prefill):
        return turns, reply
    if reply.slots:
        raise BadRow("its last assistant turn is a prefill, which can't hold media")
    return turns + [reply] * bool(reply.text.strip() or reply.others), None


def _bounded(row: Row, pixels: int) -> Row:
    """A row's own lower limit stays."""

    def within(options: Options) -> Options:
        return options | {"max_pixels": min(pixels, options.get("max_pixels", pixels))}

    videos = [replace(video, options=within(video.options)) for video in row.videos]
    return replace(row, image_options=[*map(within, row.image_options)], videos=videos)


def _as_written(turn: Turn) -> dict[str, Any]:
    calls = {key: turn.others[key] for key in CALL_NAMES if key in turn.others}
    return {"role": turn.role, "content": turn.original} | calls


def describe(table: Table, settings: DataSettings, may_be_blank: bool = False) -> str:
    """Says which column fills each role. Raises UserError if the table as a whole is unusable."""
    records, found, causes = [], [], []
    # Evenly spaced, because a file often lists one kind of row after another.
    for i in range(0, len(table), max(1, len(table) // _SAMPLE)):
        try:
            found.append(find_columns(record := table.record(i), settings.columns))
            records.append(record)
        except BadRow as error:
            causes.append(error)
    if not found:
        first = f"line {table.lines[0]}" if any(table.lines) else "row 0"
        raise UserError(f"its rows can't be read. At {first}, {causes[0]}.")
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
        stated = getattr(settings.columns, role)
        if stated and all(lookup(record, stated) is ABSENT for record in records):
            raise UserError(f"data.columns.{role} is {stated!r}, but the columns are {present}.")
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
    used["prompt"] = used["prompt"] or ["from the environment"]
    used["answer"] = used["answer"] or ["none"]
    others = (name for record in records for name in extras.find_extras(record, settings.ignore))
    used["also"] = sorted(set(others))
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
    if "" in (settings.columns.images, settings.columns.videos):
        return
    suffixes = references.IMAGE_SUFFIXES + references.VIDEO_SUFFIXES
    taken = {folded(name) for name in used["prompt"] + used["answer"] + settings.ignore}
    for record in records:
        for name, value in record.items():
            first = value[0] if isinstance(value, list) and value else value
            is_path = isinstance(first, str) and first.lower().endswith(suffixes)
            if (is_path or holds_media(value)) and not (folded(name) in taken or is_padding(value)):
                raise UserError(
                    f"the column {name!r} seems to hold media, but its name isn't recognised. "
                    f"Set data.columns.images={name} or data.columns.videos={name}, "
                    "or data.columns.images='' to go without."
                )
