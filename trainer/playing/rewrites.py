"""Says where an agent's call stopped extending its earlier ones, so that tokens were fed again."""

from rlvlm.trainer.playing.histories import MessageKey, Turn, shared_items


def rewrite_in(turn: Turn, earlier: list[Turn]) -> str | None:
    """What it has changed. None if it only goes on from an earlier call, or repeats one."""

    def conversation(other: Turn) -> list[MessageKey]:
        assert other.reply_key
        return [*other.keys, other.reply_key]

    def likeness(other: Turn) -> tuple[int, bool, bool, int]:
        same = shared_items(conversation(other), turn.keys)
        has_same_options = other.call.template_options == turn.call.template_options
        # An edited reply is compared with the one that was sampled, and not with another edit.
        return same, has_same_options, same == len(other.keys), other.call.number

    if not earlier:
        return None
    nearest = max(earlier, key=likeness)
    old, new = conversation(nearest), turn.keys
    same, has_same_options, *_ = likeness(nearest)
    if not has_same_options:
        before, now = nearest.call.template_options, turn.call.template_options
        changed = [name for name in before | now if before.get(name) != now.get(name)]
        return f"it changed {' and '.join(changed)}"
    if same == len(old) or new == nearest.keys:
        return None
    if same == len(new):
        return f"it dropped all after messages[{same - 1}]"
    # An edit leaves the next message in its place. Equal messages may come again later.
    is_edit = old[same].role == new[same].role and old[same + 1 : same + 2] == new[same + 1 :][:1]
    if not is_edit and new[same] in old[same:]:
        count = old.index(new[same], same) - same
        return f"it dropped {count} message{'s' if count > 1 else ''} before messages[{same}]"
    if not any(key.role == "assistant" for key in new[same:]) and same < len(nearest.keys):
        return f"from messages[{same}] on, it is a new conversation"
    return f"in messages[{same}], {_change(old[same], new[same])}"


def _change(old: MessageKey, new: MessageKey) -> str:
    if old.role != new.role:
        return f"the role is {new.role} where it was {old.role}"
    old_images, new_images = ([i for i in k.content if not isinstance(i, str)] for k in (old, new))
    if len(new_images) < len(old_images):
        return "an image was dropped"
    if new_images != old_images:
        return "the images differ"
    if old.reasoning != new.reasoning:
        return f"the reply's reasoning was {'changed' if new.reasoning else 'left out'}"
    if old.tool != new.tool:
        return "the reply's tool calls differ" if old.role == "assistant" else "the tool differs"
    was, now = ("".join(i for i in k.content if isinstance(i, str)) for k in (old, new))
    start = max(shared_items(was, now) - 10, 0)
    whose = "the reply's" if old.role == "assistant" else "the"
    return f"{whose} text {was[start : start + 40]!r} became {now[start : start + 40]!r}"
