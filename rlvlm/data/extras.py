"""What else other trainers put into a prompt. Each is honoured here, or refuses its row."""

import re
from typing import Any

from rlvlm.data.cells import is_padding, unpacked
from rlvlm.data.columns import folded
from rlvlm.data.messages import CALL_NAMES, Turn
from rlvlm.errors import BadRow

SYSTEM, _PAIR = ("system", "system_prompt"), ("user", "assistant")
_UNREAD_KEY = re.compile(r"tools|(image|video|audio)s?(_url)?")
_NAMES = re.compile(
    r"system(_prompt)?|history|tools|chat_template_kwargs|enable_thinking|objects"
    r"|audios?(_paths?|_urls?)?|(image|video)s?_?\d+"
)


def find_extras(record: dict[str, Any], taken: list[str]) -> dict[str, Any]:
    """The filled ones, other than those in `taken`, by their normalised names."""
    named = ((folded(name), value) for name, value in record.items())
    known = {name: value for name, value in named if _NAMES.fullmatch(name)}
    return {n: v for n, v in known.items() if not is_padding(v) and n not in map(folded, taken)}


def unread(name: str, cause: str) -> BadRow:
    return BadRow(f"{cause}. To go on regardless, set 'data.ignore=[{name}]'")


def history(extras: dict[str, Any]) -> list[dict[str, Any]]:
    """Earlier turns, as messages or as ms-swift's pairs of a question and its answer."""
    turns, entries = [], unpacked(extras.get("history"))
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, list) and len(entry) == 2:
            turns += [{"role": r, "content": c} for r, c in zip(_PAIR, entry, strict=True)]
        elif isinstance(entry, dict) and {"role", "from"} & entry.keys():
            turns.append(entry)
        elif isinstance(entry, dict | list):
            raise unread("history", f"its history has {entry!r:.60}, not a message or a pair")
    return turns


def refuse_open_call(last: Turn) -> None:
    for key in (key for key in CALL_NAMES if key in last.others):
        raise unread(key, f"its last turn has {key}, but no result follows")


def refuse_unread(extras: dict[str, Any], turns: list[Turn], ignored: list[str]) -> None:
    for name, value in extras.items():
        is_label = isinstance(value, int | float) or re.fullmatch(r"[\w ,-]+", str(value)[:200])
        if name.startswith(("audio", "image", "video")) and not is_label:
            cause = f"its column {name} seems to hold media, which rlvlm wouldn't read"
            if not name.startswith("audio"):
                cause += f" unless data.columns.{name[:5]}s lists it with any others"
            raise unread(name, cause)
        if name in SYSTEM and isinstance(value, list | dict):
            raise unread(name, f"its column {name} isn't text, so it can't be the system prompt")
    for turn in turns:
        turn.others = {key: value for key, value in turn.others.items() if key not in ignored}
        for key in filter(_UNREAD_KEY.fullmatch, turn.others):
            raise unread(key, f"its {turn.role} turn has {key}, which rlvlm can't put in a prompt")
    for tag in ("audio", "ref-object", "bbox") if "objects" in extras else ("audio", "ref-object"):
        # An answer may speak of the tag. Only `objects` fill one that the assistant wrote.
        text = "".join(t.text for t in turns if t.role != "assistant" or "objects" in extras)
        is_markup = f"</{tag}>" in text or tag in ignored
        if f"<{tag}>" in text and not is_markup:
            raise unread(tag, f"it has the placeholder <{tag}>, which rlvlm can't fill")
