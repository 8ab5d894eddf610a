"""Turns a record of any recognised schema into a Row."""

from dataclasses import replace
from typing import Any

from rlvlm.data import alpaca, extras, loss_marks, targets
from rlvlm.data.cells import holds_media, is_empty, stored_size
from rlvlm.data.columns import ABSENT, find_columns, folded, lookup, names_for, stated_names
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
from rlvlm.data.rows import Folder, Options, Row
from rlvlm.data.tool_calls import with_calls, with_results_in_order
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings

#: Rewards take these columns by name, so a header such as "Data Source" also gets this spelling.
_REWARD_COLUMNS = ("solution", "ground_truth", "data_source", "reward_model", "extra_info")


class RowBuilder:
    def __init__(
        self,
        entry: Entry,
        settings: DataSettings,
        may_be_blank: bool,
        supervised: bool,
        has_classes: bool,
    ) -> None:
        """A prompt `may_be_blank` if an environment's `reset` can supply it.

        The entry `has_classes` if its `label` column holds more than true and false.
        """
        # Without the sources, which may be the rows themselves: a builder goes to other processes.
        self.entry = replace(entry, path=None)
        self.settings = replace(entry.settings(settings), train=None, val=None)
        self.may_be_blank, self.supervised = may_be_blank, supervised
        self.has_classes = has_classes
        self.template, self.image_path = self.settings.templates()

    def build(self, index: int, record: dict[str, Any], folder: Folder) -> Row:
        """`folder` is where the record's relative paths start."""
        if cause := self.settings.limits.check_bytes(stored_size(record)):
            raise BadRow(f"the row {cause}")
        names = find_columns(record, self.settings.columns, self.may_be_blank)
        if names["prompt"] is None and not self.may_be_blank:
            wanted = ", ".join(names_for("prompt", self.settings.columns))
            raise BadRow(f"the prompt is missing or empty (looked in {wanted})")

        column, ignored = names["prompt"] or "prompt", self.settings.ignore
        path = self.image_path
        image_columns, video_columns = (
            stated_names(role, self.settings.columns) or [*filter(None, [names[role]])]
            for role in ("images", "videos")
        )
        taken = [*filter(None, names.values()), *ignored, *(path.names if path else ())]
        taken += image_columns + video_columns
        in_template = self.template.names if self.template else ()
        cell = alpaca.prompt_of(record, column, [*taken, *in_template]) if names["prompt"] else ""
        chat = as_messages(cell)
        turns = [read_turn(turn) for turn in chat or [{"role": "user", "content": cell}]]
        written = [_as_written(turn) for turn in turns]
        answer = lookup(record, names["answer"])
        answer = None if answer is ABSENT else answer
        may_be_prefill = folded(column) == "prompt"  # As in TRL.
        if self.supervised:
            added = self._added_turns(turns, record, names, answer, may_be_prefill)
            turns, reply = turns + added, None
        else:
            turns, reply = _parted(turns, may_be_prefill)
        prompt = written[: len(turns)] if chat else str(cell)

        if reply and answer is None and self.settings.columns.answer is None:
            answer = reply.answer
            loss_marks.refuse_as_answer(reply, ignored)
        else:
            reply = None
        answer_is_output = names["output"] is not None and names["answer"] == names["output"]
        if not self.supervised and (reply or answer_is_output):
            self._refuse_bad_example(record, names, answer)
        columns = self._plain_columns(record, column, written) | {"answer": answer}
        if self.entry.name and is_empty(columns.get("data_source")):
            columns["data_source"] = self.entry.name

        found = extras.find_extras(record, taken)
        turns = self._with_earlier(turns, found)
        extras.refuse_unread(found, [*turns, reply] if reply else turns, ignored)
        if not self.supervised:
            extras.refuse_open_call(reply or turns[-1])
        stored = with_calls(turns, found.get("tools"))
        turns = with_results_in_order(stored)
        image_cells = [path.render(record)] if path else _filled(record, image_columns)
        images = _media(stored, turns, "image", image_cells, ignored)
        videos = _media(stored, turns, "video", _filled(record, video_columns), ignored)
        taught = targets.taught_turns(turns, added) if self.supervised else ()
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

    def _added_turns(
        self,
        turns: list[Turn],
        record: dict[str, Any],
        names: dict[str, str | None],
        answer: Any,
        may_be_prefill: bool,
    ) -> list[Turn]:
        """What a supervised row adds to its prompt. Marks all turns as learnt or not."""
        ignored = self.settings.ignore
        if names["output"] and names["output"] not in ignored:
            answer = lookup(record, names["output"])
        completion = targets.completion_of(record, ignored)
        added = targets.added_turns(turns, completion, answer, may_be_prefill)
        self._refuse_bad_example(record, names, (added or turns)[-1].text)
        loss_marks.mark_turns(turns + added, record, ignored)
        return added

    def _refuse_bad_example(
        self, record: dict[str, Any], names: dict[str, str | None], answer: Any
    ) -> None:
        skipped = [*self.settings.ignore, *filter(None, names.values())]
        # A label of 0 is only a class among other classes, or beside an answer, which KTO lacks.
        has_answer_column = names["answer"] not in (None, names["output"])
        is_false = str(lookup(record, "label")).strip().lower() == "false"
        if (self.has_classes or has_answer_column) and not is_false:
            skipped.append("label")
        loss_marks.refuse_bad_example(record, answer, skipped)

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
        rows_system, turns = (turns[:1], turns[1:]) if turns[0].role == "system" else ([], turns)
        texts = [text for text in map(found.get, extras.SYSTEM) if isinstance(text, str)]
        systems = rows_system + [Turn("system", text) for text in texts]
        if self.settings.system_prompt:
            if rows_system and rows_system[0].slots:
                raise BadRow("data.system_prompt would replace a system turn that holds media")
            systems = [Turn("system", self.settings.system_prompt)]
        if len({turn.text.strip() for turn in systems}) > 1:
            name = next(name for name in extras.SYSTEM if name in found)
            raise extras.unread(name, f"its column {name} differs from its other system prompt")
        earlier = [read_turn(turn) for turn in extras.history(found)]
        if self.supervised:
            loss_marks.mark_turns(earlier, {}, self.settings.ignore)
        return systems[:1] + earlier + turns


def _filled(record: dict[str, Any], columns: list[str]) -> list[Any]:
    cells = (lookup(record, name) for name in columns)
    return [cell for cell in cells if not (cell is ABSENT or is_empty(cell))]


def _media(
    stored: list[Turn], shown: list[Turn], kind: str, cells: list[Any], ignored: list[str]
) -> list[tuple[Any, dict[str, Any]]]:
    """Pairs each image or video with its part, in the order of the `shown` turns.

    Empty parts take the cells' items, in the order of the `stored` ones.
    """
    given = [item for cell in cells for item in references.listed(cell, kind)]
    # An answer may speak of a <video>, and a page hold one. Such tags count only if media is left.
    if sum(references.payload(slot) is None for slot in slots_of(stored, kind)) > len(given):
        for turn in stored:
            is_markup = not given and (f"</{kind}>" in turn.text or kind in ignored)
            if turn.role == "assistant" or is_markup:
                turn.keep_tags_as_text(kind)
    slots = slots_of(stored, kind)
    if not slots:
        return [(item, {}) for item in given]
    inline = [references.payload(slot) for slot in slots]
    if inline == [references.payload(item) for item in given]:  # The cell repeats the parts.
        items = given
    else:
        held = sum(item is not None for item in inline)
        if held + len(given) != len(slots):
            hint = f". If they are in a column, set data.columns.{kind}s. "
            hint += f"If the tag is only text, set 'data.ignore=[{kind}]'"
            raise BadRow(
                mismatch(kind, len(slots), held + len(given)) + ("" if given or held else hint)
            )
        items = [given.pop(0) if item is None else item for item in inline]
    by_slot = {id(slot): item for slot, item in zip(slots, items, strict=True)}
    return [(by_slot[id(slot)], slot) for slot in slots_of(shown, kind)]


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
    return [*turns, reply] if reply.text.strip() or reply.others else turns, None


def _bounded(row: Row, pixels: int) -> Row:
    """A row's own lower limit stays."""

    def within(options: Options) -> Options:
        return options | {"max_pixels": min(pixels, options.get("max_pixels", pixels))}

    videos = [replace(video, options=within(video.options)) for video in row.videos]
    return replace(row, image_options=[*map(within, row.image_options)], videos=videos)


def _as_written(turn: Turn) -> dict[str, Any]:
    calls = {key: turn.others[key] for key in CALL_NAMES if key in turn.others}
    return {"role": turn.role, "content": turn.original} | calls
