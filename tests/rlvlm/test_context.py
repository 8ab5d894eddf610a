"""What an environment's `context` is given, and how its messages are matched."""

import pytest

from rlvlm.env.context import ContextCall, RowPart
from rlvlm.env.stored_images import images_in, store
from rlvlm.settings.data import DataSettings
from tests.rows import picture


def conversation(folder, turns):
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": store([picture(turn)], folder)})
        messages.append({"role": "assistant", "content": ["left"]})
    return messages[:-1]


def test_one_of_several_equal_replies_keeps_its_own_place(tmp_path):
    call = ContextCall(list, DataSettings(), tmp_path, {})
    assert call(lambda m: [m[0], *m[-2:]], conversation(tmp_path, 4)) == [0, 5, 6]


def test_an_edited_image_is_stored_once_and_not_if_the_call_fails(tmp_path):
    def shrunk(messages):
        for message in messages[::2]:
            message["content"][0]["image"].thumbnail((16, 16))
        return messages

    messages, made = conversation(tmp_path, 3), {}
    with pytest.raises(TypeError, match="is not a message"):
        ContextCall(list, DataSettings(), tmp_path, {})(lambda m: [*shrunk(m), 1], messages)
    assert len([*tmp_path.iterdir()]) == 3
    for _ in range(2):
        found = ContextCall(list, DataSettings(), tmp_path, made)(shrunk, messages)
        assert found[0]["content"][0].size == (16, 11) and len([*tmp_path.iterdir()]) == 6


def test_the_rows_image_may_be_repeated_before_its_own_message(tmp_path):
    own = RowPart("image", 0)
    call = ContextCall(lambda: [picture(0)], DataSettings(), tmp_path, {})
    first, second = call(
        lambda m: [{"role": "user", "content": ["Goal:", *m[0]["content"]]}, *m],
        [{"role": "user", "content": [own]}],
    )
    assert first["content"] == ["Goal:", own] and len(images_in(second["content"])) == 1
