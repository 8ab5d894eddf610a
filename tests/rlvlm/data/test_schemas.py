import base64
import pickle

import pytest
from PIL import Image

from rlvlm.data.readers.sources import open_rows
from rlvlm.data.rows import VideoReference
from rlvlm.errors import BadRow, UserError
from rlvlm.settings.data import ColumnSettings, DataSettings

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}


def text(words):
    return {"type": "text", "text": words}


def user(content):
    return {"role": "user", "content": content}


def read(record, **settings):
    return open_rows([record], DataSettings(**settings), "data.train")[0]


def in_every_schema(kind, paths):
    tagged, plural, parts = f"<{kind}>" * len(paths) + "Why?", f"{kind}s", [text("Why?")]
    reply = {"role": "assistant", "content": "007"}
    return {
        "native": {"prompt": "Why?", plural: paths, "answer": "007"},
        "verl": {"prompt": [user(tagged)], plural: paths, "reward_model": {"ground_truth": "007"}},
        "trl": {
            "prompt": [user([{"type": kind}] * len(paths) + parts)],
            plural: paths,
            "solution": "007",
        },
        "inline": {
            "prompt": [user([{"type": kind, kind: path} for path in paths] + parts)],
            "answer": "007",
        },
        "openai": {
            "messages": [
                user([{"type": f"{kind}_url", f"{kind}_url": {"url": p}} for p in paths] + parts),
                reply,
            ]
        },
        "easyr1": {"problem": tagged, plural: paths, "answer": "007"},
        "r1v": {"problem": "Why?", kind: paths[0] if len(paths) == 1 else paths, "solution": "007"},
        "swift": {"messages": [user(tagged), reply], plural: paths},
        "llama_factory": {
            "conversations": [{"from": "human", "value": tagged}, {"from": "gpt", "value": "007"}],
            plural: paths,
        },
        "question": {"Question": "Why?", plural.upper(): paths, "Answer": "007"},
    }


@pytest.mark.parametrize(
    "kind, paths",
    [("image", []), ("image", ["/a.png"]), ("image", ["/a.png", "/b.png"]), ("video", ["/a.mp4"])],
)
def test_every_schema_gives_the_same_row(kind, paths):
    for schema, record in in_every_schema(kind, paths).items():
        row = read(record, system_prompt="Be brief.", prompt_template="{{ content | trim }} Think.")
        assert row.messages == [
            {"role": "system", "content": [text("Be brief.")]},
            user([{"type": kind}] * len(paths) + [text("Why? Think.")]),
        ], schema
        assert row.images + [video.source for video in row.videos] == paths, schema
        assert row.answer == row.columns["answer"] == "007", schema
        assert "007" not in str(row.prompt), schema
        assert pickle.loads(pickle.dumps(row)) == row


def test_media_keeps_its_place_across_turns():
    chat = [user("A<image>B<video>"), {"role": "assistant", "content": "C"}, user("<image>D")]
    row = read({"prompt": chat, "images": ["/1.png", "/2.png"], "video": "/v.mp4"})
    assert [turn["content"] for turn in row.messages] == [
        [text("A"), IMAGE, text("B"), VIDEO],
        [text("C")],
        [IMAGE, text("D")],
    ]
    assert (row.images, row.answer, row.prompt) == (["/1.png", "/2.png"], None, chat)


def test_rewards_get_the_columns_but_no_media():
    chat = [user([{"type": "image", "image": b"pixels"}, text("Why?")])]
    row = read({"prompt": chat, "mask": b"more", "extra_info": {"id": 1}, "Solution": 7})
    assert row.prompt == [user([IMAGE, text("Why?")])]
    assert row.columns == {
        "prompt": row.prompt,
        "extra_info": {"id": 1},
        "Solution": 7,
        "solution": 7,
        "answer": 7,
    }


@pytest.mark.parametrize("answer", [0, False, "", [], 1.5, ["a", "b"], {"box": [1, 2]}, None])
def test_an_answer_is_kept_and_a_solution_does_not_replace_it(answer):
    row = read({"problem": "Why?", "answer": answer, "solution": "Because."})
    assert row.answer == answer and type(row.answer) is type(answer)


@pytest.mark.parametrize(
    "answer", [[1, 2, 3.5, 4], ["cat", "dog"], [{"bbox_2d": [1]}], {"a": 1}, []]
)
def test_a_conversations_answer_may_be_a_list_or_a_dict(answer):
    turns = [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": answer}]
    row = read({"conversations": turns})
    assert (row.answer, row.columns["conversations"]) == (answer, turns)


def test_every_form_of_image():
    picture, uri = (
        Image.new("RGB", (2, 2)),
        "data:image/png;base64," + base64.b64encode(b"c").decode(),
    )
    forms = [b"a", {"bytes": b"b", "path": "x"}, uri, {"bytes": None, "path": "d"}, picture]
    row = read({"prompt": "Why?", "images": [*forms, "file:///e"]}, media_dir="/media")
    assert row.images == [b"a", b"b", b"c", "/media/d", picture, "/e"]


def test_frames_and_video_options():
    frames = ["/1.png", "/2.png"]
    for cell in (frames, [frames]):
        assert read({"prompt": "Why?", "videos": cell}).videos == [VideoReference(frames)]
    prompt = [user([{"type": "video", "fps": 1}, text("Why?")])]
    row = read({"prompt": prompt, "videos": [{"video": "/v.mp4", "fps": 4, "max_frames": 8}]})
    assert row.videos == [VideoReference("/v.mp4", {"fps": 1, "max_frames": 8})]


def test_named_columns_and_templates(tmp_path):
    template = tmp_path / "format.jinja"
    template.write_text("{{ content }} {{ choices | join('/') }}<image>\n")
    row = read(
        {"body": "Which?", "id": 3, "choices": ["x", "y"], "meta": {"label": "B"}},
        columns=ColumnSettings(prompt="body", answer="meta.label"),
        prompt_template=str(template),
        image_path="/pictures/{{ id }}.png",
    )
    assert row.messages == [user([text("Which? x/y"), IMAGE])]
    assert (row.images, row.answer, row.prompt) == (["/pictures/3.png"], "B", "Which?")


def test_an_empty_cell_is_blank_in_a_template():
    row = read({"prompt": "Why?", "hint": None}, prompt_template="{{ content }}{{ hint }}")
    assert row.messages == [user([text("Why?")])]


def test_the_system_prompt_replaces_a_rows_own():
    record = {"prompt": [{"role": "system", "content": "Old."}, user("Why?")]}
    assert read(record).messages[0]["content"] == [text("Old.")]
    messages = read(record, system_prompt="New.").messages
    assert [turn["content"] for turn in messages] == [[text("New.")], [text("Why?")]]


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"prompt": "<image><image>?", "images": ["a.png"]}, "2 <image> tags, but the row has 1"),
        ({"prompt": "<image>?", "images": ["a.png", "b.png"]}, "1 <image> tag, but the row has 2"),
        ({"prompt": "<video>?"}, "data.columns.videos"),
        ({"prompt": " "}, "missing or empty"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"prompt": [{"role": "assistant", "content": "4"}]}, "end with a user turn"),
        ({"prompt": [{"role": "judge", "content": "4"}]}, "role is 'judge'"),
        ({"prompt": [user([{"type": "audio"}])]}, "type is 'audio'"),
        ({"prompt": "?", "images": [3]}, "3 isn't media"),
        ({"prompt": "?", "video": {"video": "v.mp4", "fps": 0}}, "fps is 0"),
        ("words", "not an object"),
    ],
)
def test_a_bad_row_gives_its_cause_and_spoils_no_other(record, cause):
    rows = open_rows([record, {"prompt": "Fine.", "image": "a.png"}], DataSettings(), "data.train")
    with pytest.raises(BadRow, match=cause):
        rows[0]
    assert rows[1].prompt == "Fine."


@pytest.mark.parametrize(
    "template, cause",
    [("{{ content }}{{ hint }}", "'hint' is undefined"), ("{{ answer }}", "0 <image> tags")],
)
def test_a_template_cannot_lose_anything_silently(template, cause):
    with pytest.raises(BadRow, match=cause):
        read({"prompt": "Why?", "image": "a.png"}, prompt_template=template)


@pytest.mark.parametrize(
    "record, columns, cause",
    [
        ({"body": "?"}, {}, "The columns are body.*data.columns.prompt"),
        ({"problem": "a", "question": "b"}, {}, "could both be the prompt"),
        ({"prompt": "?", "photo": "a.jpg"}, {}, "data.columns.images=photo"),
        ({"prompt": "?"}, {"answer": "label"}, "data.columns.answer is 'label'"),
    ],
)
def test_unclear_columns_stop_the_source(record, columns, cause):
    with pytest.raises(UserError, match=f"^data.val: .*{cause}"):
        open_rows([record], DataSettings(columns=ColumnSettings(**columns)), "data.val")


def test_spaces_around_a_role_do_not_matter():
    rows = open_rows([{"prompt": [{"role": " User ", "content": "Why?"}]}], DataSettings(), "data")
    assert rows[0].messages == [user([text("Why?")])]


def test_a_result_that_is_put_in_order_takes_its_image_along():
    calls = [{"id": name, "name": "zoom"} for name in "ab"]
    results = [{"role": "tool", "content": f"{name}<image>", "tool_call_id": name} for name in "ba"]
    prompt = [user("<image>?"), {"role": "assistant", "tool_calls": calls}, *results]
    row = read({"prompt": prompt, "images": ["/0.png", "/b.png", "/a.png"]})
    assert [turn["content"][0] for turn in row.messages[2:]] == [text("a"), text("b")]
    assert row.images == ["/0.png", "/a.png", "/b.png"]


def test_a_tag_that_is_ignored_stays_text_under_a_template():
    record, options = {"prompt": "Is <video> HTML?", "image": "/a.png"}, {"ignore": ["video"]}
    row = read(record, prompt_template="{{ content }} Say.", **options)
    assert row.messages == [user([IMAGE, text("Is <video> HTML? Say.")])]


def test_an_instruction_alone_is_left_to_an_environment():
    (row,) = open_rows([{"instruction": "Click."}], DataSettings(), "data", may_be_blank=True)
    assert (row.prompt, row.columns["instruction"]) == ("", "Click.")


def test_images_may_have_a_column_each(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "Question,Image 1,Image 2,answer\nSame?,a.png,b.png,no\nOne?,,c.png,yes\nNone?,,,no\n"
    )

    def opened(images):
        return open_rows(str(path), DataSettings(columns=ColumnSettings(images=images)), "data.val")

    with pytest.raises(UserError, match=r"data.columns.images=\[Image 1,Image 2\]"):
        opened(None)
    rows = opened(["image_2", "image_1"])
    found = [[image.rpartition("/")[2] for image in rows[index].images] for index in range(3)]
    assert found == [["b.png", "a.png"], ["c.png"], []]
    assert rows.schema == "prompt: question, images: image_2 and image_1, answer: answer"
    assert rows[0].columns == {"Question": "Same?", "answer": "no"}
    with pytest.raises(BadRow, match=r"unless data\.columns\.images lists it"):
        opened("image_1")[0]
    with pytest.raises(UserError, match="images has 'image_3', but the columns are"):
        opened(["image_1", "image_3"])
