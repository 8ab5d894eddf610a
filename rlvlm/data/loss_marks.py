"""Other trainers' marks of what to learn. Each is honoured, or makes its row bad."""

from typing import Any

from rlvlm.data.cells import is_padding, unpacked
from rlvlm.data.columns import folded
from rlvlm.data.extras import unread
from rlvlm.data.messages import Turn
from rlvlm.errors import BadRow

#: These mean nothing else, so they are marks as columns too.
_COLUMNS = ("loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "sample_weight")
#: As columns these may mean something else, so a row whose value could be a "no" is only named.
_VAGUE = ("weight", "loss", "train", "training", "trainable", "train_on_turn")
#: The keys of a turn, or of one of its parts, that say whether it is learnt.
_KEYS = (*_COLUMNS, *_VAGUE, "label")
#: torchtune's, which says the opposite.
_MASKED = "masked"
#: Ranges of characters, and a name whose 0 means "learn" to some trainers and "skip" to others.
_UNREAD = ("train_detail", "training_detail", "mask")
_ALL = {*_KEYS, *_UNREAD, _MASKED, "kto_tag", "weights", *(f"{name}s" for name in _COLUMNS)}
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")
_KTO_LABELS = ("1", "true", "0", "-1", "false")


def labels_are_classes(records: list[dict[str, Any]]) -> bool:
    """Whether a `label` column holds more than true and false, so that its 0 is only a class."""
    labels = (cell for record in records for name, cell in _filled(record, []) if name == "label")
    return any(_word(label) not in _KTO_LABELS for label in labels)


def refuse_bad_example(record: dict[str, Any], answer: Any, skipped: list[str]) -> None:
    """KTO's data marks answers to move away from. `skipped` names columns that are no marks."""
    for name, value in _filled(record, skipped):
        is_the_answer = name == "label" and _word(value) == _word(answer) != "false"
        if name in ("label", "kto_tag") and _word(value) in (*_NO, "-1") and not is_the_answer:
            raise unread(name, f"its column {name} is false, which marks an answer not to learn")


def mark_turns(turns: list[Turn], record: dict[str, Any], ignored: list[str]) -> None:
    """Sets `learnt` on each of the assistant's turns."""
    replies = [turn for turn in turns if turn.role == "assistant"]
    for turn in replies:
        turn.learnt = _is_learnt(turn, ignored)
    for name, value in _filled(record, ignored):
        values = unpacked(value)
        if name in (*_VAGUE, "weights") and _could_say_no(values):
            raise unread(name, f"its column {name} is {values!r:.60}, which may mean not to learn")
        if name.removesuffix("s") not in _COLUMNS:
            continue
        if isinstance(values, list | tuple) and len(values) in (len(turns), len(replies)):
            marked = turns if len(values) == len(turns) else replies
            for turn, mark in zip(marked, values, strict=True):
                if turn.role == "assistant" and not _says_yes(name, mark):
                    turn.learnt = False
        elif not _says_yes(name, values):
            raise unread(name, f"its column {name} marks the whole row as not to be learnt")


def refuse_as_answer(reply: Turn, ignored: list[str]) -> None:
    """A turn that is marked not to be learnt may be wrong, so a reward must not pay for it."""
    try:
        is_disowned = not _is_learnt(reply, ignored)
    except BadRow:  # A weight such as 0.5 says nothing against the answer.
        return
    if is_disowned:
        raise BadRow("its last assistant turn is marked not to be learnt, so it is no answer")


def _is_learnt(turn: Turn, ignored: list[str]) -> bool:
    parts = {_marks_say_yes(part, ignored) for part in turn.part_keys}
    if len(parts) > 1:
        raise BadRow("only a part of one of its assistant turns is marked to be learnt")
    return _marks_say_yes(turn.others, ignored) and False not in parts


def _marks_say_yes(keys: dict[str, Any], ignored: list[str]) -> bool:
    verdicts = []
    for name, value in _filled(keys, ignored):
        if name in _UNREAD:
            raise unread(name, f"its assistant turn has {name}, a mark that rlvlm doesn't read")
        if name == _MASKED:
            verdicts.append(not _says_yes(name, value))
        elif name in _KEYS:
            verdicts.append(_says_yes(name, value))
    return all(verdicts)


def _says_yes(name: str, mark: Any) -> bool:
    """A list, such as one for each token, must say the same throughout."""
    words = _words(mark := unpacked(mark))
    if words <= set(_YES) or words <= set(_NO):
        return words <= set(_YES)
    raise unread(name, f"its {name} is {mark!r:.60}, but a turn is learnt whole (1) or not (0)")


def _could_say_no(mark: Any) -> bool:
    words = _words(mark)
    return words <= {*_YES, *_NO} and not words <= set(_YES)


def _filled(holder: dict[str, Any], ignored: list[str]) -> list[tuple[str, Any]]:
    """Those that could be marks, by their normalised names."""
    known = _ALL - set(map(folded, ignored))
    named = ((folded(name), value) for name, value in holder.items())
    return [(name, value) for name, value in named if name in known and not is_padding(value)]


def _words(mark: Any) -> set[str]:
    return set(map(_word, mark)) if isinstance(mark, list | tuple) else {_word(mark)}


def _word(value: Any) -> str:
    """In one spelling: 1.00 is "1", and FALSE is "false"."""
    text = str(value).strip().lower()
    try:
        return f"{float(text):g}"
    except ValueError:
        return text
