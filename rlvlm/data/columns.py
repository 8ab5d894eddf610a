"""Finds the columns that hold a record's prompt, media and answer."""

from typing import Any

from rlvlm.data.cells import is_empty, unpacked
from rlvlm.errors import BadRow
from rlvlm.settings.data import ColumnSettings

#: The recognised names, best first. Two from the same tuple in one record are ambiguous.
_NAMES: dict[str, list[tuple[str, ...]]] = {
    "prompt": [("prompt",), ("messages", "conversations"), ("problem", "question"), ("query",)],
    "images": [("images", "image"), ("image_path", "image_paths"), ("image_url", "image_urls")],
    "videos": [("videos", "video"), ("video_path", "video_paths"), ("video_url", "video_urls")],
    "answer": [("reward_model.ground_truth",), ("answer", "ground_truth"), ("solution",)],
}
#: Alpaca's and Dolly's. They count only in a row that has an instruction and none of the above.
INSTRUCTION, INPUTS, OUTPUTS = "instruction", ("input", "context"), ("output", "response")
ABSENT = object()


def folded(name: object) -> str:
    """Normalises a column name, so that a spreadsheet's "Image Path" matches `image_path`."""
    return "_".join(str(name).lower().replace("-", " ").split())


def stated_names(role: str, settings: ColumnSettings) -> list[str] | None:
    """The columns that the user has named for a role. Only media can have several."""
    if (stated := getattr(settings, role)) is None:
        return None
    return [str(name) for name in (stated if isinstance(stated, list) else [stated]) if name != ""]


def names_for(role: str, settings: ColumnSettings) -> list[str]:
    if (stated := stated_names(role, settings)) is not None:
        return stated
    names = [name for group in _NAMES[role] for name in group]
    return [*names, INSTRUCTION] if role == "prompt" else names


def headings(settings: ColumnSettings, *roles: str) -> set[str]:
    """The normalised names of the columns that fill these roles, or that hold the field."""
    names = {folded(name) for role in roles for name in names_for(role, settings)}
    return names | {name.partition(".")[0] for name in names}


def lookup(record: Any, name: str | None) -> Any:
    """The value in a column, or ABSENT. A name such as `meta.label` reads a nested field."""
    if name is None or not isinstance(record, dict):
        return ABSENT
    if name in record:
        return record[name]
    keys = [key for key in record if folded(key) == folded(name)]
    if len(keys) > 1:
        raise BadRow(f"the columns {keys[0]!r} and {keys[1]!r} could both be {name!r}. Rename one")
    if keys:
        return record[keys[0]]
    outer, dot, inner = name.partition(".")
    return lookup(unpacked(lookup(record, outer)), inner) if dot else ABSENT


def find_columns(
    record: dict[str, Any], settings: ColumnSettings, may_be_blank: bool = False
) -> dict[str, str | None]:
    """Each role's column or None, per record, since a JSON file's lines may have different keys.

    `output` is the answer that goes with an instruction, though the row may have another to grade.
    """
    names = {role: _find(record, role, stated_names(role, settings)) for role in _NAMES}
    names["output"] = None
    has_other_prompt = names["prompt"] and folded(names["prompt"]) not in (INSTRUCTION, *INPUTS)
    if has_other_prompt or lookup(record, INSTRUCTION) is ABSENT:
        return names
    output = _first_filled(record, OUTPUTS)
    # Where an environment makes the prompt, an instruction alone is for its `reset` to read.
    may_be_prompt = settings.prompt is None or folded(settings.prompt) == INSTRUCTION
    if names["prompt"] is None and may_be_prompt and (output or not may_be_blank):
        names["prompt"] = _first_filled(record, (INSTRUCTION, *INPUTS))
    if names["prompt"] and settings.answer is None:
        names["output"] = output
        names["answer"] = names["answer"] or output
    return names


def _first_filled(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    cells = ((name, lookup(record, name)) for name in names)
    return next((name for name, cell in cells if not (cell is ABSENT or is_empty(cell))), None)


def _find(record: dict[str, Any], role: str, stated: list[str] | None) -> str | None:
    for group in _NAMES[role] if stated is None else [(name,) for name in stated]:
        values = {name: value for name in group if (value := lookup(record, name)) is not ABSENT}
        filled = [name for name, value in values.items() if not is_empty(value)]
        if len(filled) > 1 and not _same(values[filled[0]], values[filled[1]]):
            raise BadRow(
                f"the columns {filled[0]!r} and {filled[1]!r} could both be the {role}. "
                f"Choose one with data.columns.{role}"
            )
        if filled:
            return filled[0]
        if values and role == "answer":  # A blank answer must not fall back to `solution`.
            return next(iter(values))
    return None


def _same(first: Any, second: Any) -> bool:
    return first in (second, [second]) or [first] == second
