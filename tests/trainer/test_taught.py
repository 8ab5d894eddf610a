"""What `rlvlm check` says that other trainers' rows show and teach."""

import json
import re
from importlib import resources

import pyarrow
import pyarrow.parquet
import pytest
import transformers

import rlvlm
from rlvlm.errors import UserError
from tests.conftest import cases, extra
from tests.rows import picture, read_jsonl, write_jsonl

GOOD = {"prompt": "Fine?", "answer": "Yes."}
PARAMETERS = {"type": "object", "properties": {"q": {"type": "string", "description": "What."}}}
FIND = {"name": "find", "description": "Finds.", "parameters": PARAMETERS}


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", **keys):
    return {"role": "assistant", "content": content, **keys}


def result(content, **keys):
    return {"role": "tool", "content": content, **keys}


def written(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def shown(tiny, tmp_path):
    def check(rows, *overrides, family="qwen3_vl", template=None, algorithm="sft"):
        """Each row's line of rows.jsonl, or its `cause` if it is bad. `rows` may be a file."""
        if isinstance(rows, list):
            rows = write_jsonl(tmp_path / "data.jsonl", [*rows, GOOD])
        run = [f"model.path={tiny(family)}", f"data.train={rows}", f"algorithm={algorithm}"]
        run += [f"trainer.output_dir={tmp_path}/run", "data.on_bad_row=skip", "check.engines=false"]
        if algorithm == "sft":
            run.append("reward.functions=[]")
        if template:
            file = resources.files("trl") / f"chat_templates/{template}.jinja"
            run.append(f"model.chat_template={file}")
        try:
            found = rlvlm.check([*run, *overrides])
        except UserError as error:
            pytest.fail(str(error))
        lines = {line["row"]: line for line in read_jsonl(tmp_path / "run/rows.jsonl")}
        bad = found["data"]["data.train"]["bad_rows"]
        lines |= {index: {"cause": cause} for index, cause in bad.items()}
        return [lines[index] for index in sorted(lines)]

    return check


def taught(line):
    return line.get("completion") or line["cause"]


def test_marked_turns_are_honoured_or_their_row_is_named(shown):
    def row(mark=(), **columns):
        first = assistant("Wrong.") | dict(mark)
        return {"messages": [user("1?"), first, user("2?"), assistant("Right.")], **columns}

    left_out = [row({key: 0}) for key in ("step_loss_mask", "loss_mask", "loss_weight", "label")]
    left_out += [row({"loss_mask": mark}) for mark in ("0", " False", "0.00", 0.0, [0, 0])]
    left_out += [row({"training": False}), row({"masked": True}), row({"Loss-Mask": 0})]
    left_out += [row({"content": [{"type": "text", "text": "Wrong.", "train": False}]})]
    left_out += [row(loss_mask=[0, 0, 0, 1]), row(step_loss_mask="[0, 1]")]
    left_out += [{"messages": row()["messages"][2:], "history": row({"weight": 0})["messages"][:2]}]
    learnt = [row({"loss_weight": 1.0}), row({"masked": False}), row(label=True, loss_mask=[1] * 9)]
    learnt += [row(weight=72.5, weights=[0, 3], train="by rail")]
    halves = [{"type": "text", "text": "A", "weight": weight} for weight in (0, 1)]
    named = [(row(label=mark), "label is false") for mark in (False, "false", 0, "0")]
    named += [
        (GOOD | {"label": False}, "label is false"),
        (row({"loss_weight": 0.5}), "loss_weight is 0.5"),
        (row({"loss_mask": [0, 1]}), "loss_mask is [0, 1]"),
        (row({"train_detail": [{"begin_offset": 0, "train": False}]}), "train_detail"),
        (row({"content": halves}), "only a part"),
        (row(loss_weight=0), "whole row"),
        (row(label=-1), "label is false"),
        (row(weight=0), "weight is 0"),
        (row(train=False), "train is False"),
        (row(weights=[0, 1]), "weights is [0, 1]"),
        (row(loss_mask=[0, 1, 1]), "loss_mask is [0, 1, 1]"),
    ]
    lines = iter(shown([*left_out, *learnt, *(bad for bad, _ in named)]))
    for given in left_out:
        line = next(lines)
        assert taught(line) == "Right." and "Wrong." in line["prompt"], given
    for given in learnt:
        assert taught(next(lines)).startswith("Wrong."), given
    for given, cause in named:
        assert cause in next(lines).get("cause", ""), given


def test_a_label_that_is_a_class_or_is_ignored_marks_nothing(shown):
    rows = [{"messages": [user("?"), assistant("Cat.")], "label": label} for label in (0, 2)]
    assert [taught(line) for line in shown(rows)[:2]] == ["Cat.", "Cat."]
    rows = [{"messages": [user("?"), assistant("Cat.", weight=0.5)], "label": False}]
    assert taught(shown(rows, "data.ignore=[label,weight]")[0]) == "Cat."


ALPACA = {"instruction": "Add.", "input": "1 and 2", "output": "It is 3."}


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_alpacas_rows_are_read_in_full(shown, algorithm):
    rows = [
        ALPACA,
        ALPACA | {"input": ""},
        ALPACA | {"instruction": None},
        ALPACA | {"system": "Be brief.", "history": [["Hi.", "Hello."]]},
        {"Instruction": "Add.", "context": "1 and 2", "response": "It is 3."},
        ALPACA | {"input": "<image>", "images": [picture(0)]},
        ALPACA | {"answer": "3"},
        ALPACA | {"kto_tag": False},
        {"messages": [user("?"), assistant("No.")], "label": False},
    ]
    *lines, graded, kto, disliked, _ = shown(rows, algorithm=algorithm)
    turns = [re.findall(r"\n(.*?)<\|im_end", line.get("prompt", ""), re.DOTALL) for line in lines]
    turns = [[turn.rpartition("user\n")[2] for turn in row] for row in turns]
    assert turns[:3] == [["Add.\n1 and 2"], ["Add."], ["1 and 2"]] and turns[4] == turns[0]
    assert re.search(r"Be brief.*Hi.*Hello.*Add.\n1 and 2", lines[3]["prompt"], re.DOTALL)
    assert lines[5]["modality"] == "image" and "Add.\n<|vision_start|>" in lines[5]["prompt"]
    assert {line["answer"] for line in lines} == {"It is 3."} and graded["answer"] == "3"
    if algorithm == "sft":
        assert {taught(line) for line in (*lines, graded)} == {"It is 3."}
    assert "kto_tag is false" in kto["cause"] and "label is false" in disliked["cause"]


@pytest.mark.parametrize("template", ["", "{{ content }}: {{ input }}"])
def test_alpacas_input_is_shown_once_when_the_columns_are_named(shown, tmp_path, template):
    run = ["data.columns.prompt=instruction", "data.columns.answer=output"]
    run.append(f"data.prompt_template='{template}'")
    (line,) = shown(write_jsonl(tmp_path / "alpaca.jsonl", [ALPACA]), *run)
    assert line["prompt"].count("1 and 2") == 1


def test_llama_factorys_parts_are_read_like_any_others(shown, tmp_path):
    def parts(**values):
        return [{"type": kind, "value": value} for kind, value in values.items()]

    picture(0).save(tmp_path / "a.png")
    function = {"name": "find", "arguments": {"q": "owls"}}
    theirs = [
        user(parts(image_url="a.png", text="Where?")) | {"loss_weight": 0.0},
        assistant(parts(reasoning="Hm.", text="So.", tool_call=json.dumps(function))),
        result(parts(text="In trees.")),
        assistant(parts(text="Up."), loss_weight=1.0),
    ]
    ours = [user("<image>Where?"), assistant("So.", reasoning_content="Hm.", tool_calls=[function])]
    ours += [result("In trees."), assistant("Up.")]
    rows = [{"messages": theirs, "tools": json.dumps([FIND])}]
    rows += [
        {"messages": ours, "image": "a.png", "tools": [{"type": "function", "function": FIND}]}
    ]
    rows += [{"messages": [user(parts(audio_url="a.wav")), assistant("?")]}]
    first, second, audio, _ = shown(rows, template="qwen3_vl")
    assert first | {"row": 1} == second and "Hm." in taught(first)
    assert "type is 'audio'" in audio["cause"]


def test_results_are_shown_in_the_order_of_their_calls(shown):
    calls = [{"id": id_, "name": name} for id_, name in enumerate(("first", "second"))]

    def row(*results, **columns):
        return GOOD | {"prompt": [user("?"), assistant(tool_calls=calls), *results], **columns}

    small, large = picture(0, (16, 16)), picture(1, (64, 64))
    one, two = result("One<image>", tool_call_id="0"), result("Two<image>", tool_call_id="1")
    rows = [row(one, two, images=[small, large]), row(two, one, images=[large, small])]
    rows += [row(result("Two", name="second"), result("One", name="first"))]
    rows += [row(result("Two", tool_call_id=1))]
    in_order, swapped, by_name, alone, _ = shown(rows)
    assert in_order["prompt"] == swapped["prompt"]
    assert by_name["prompt"].index("One") < by_name["prompt"].index("Two")
    assert "call of first has no result" in alone["cause"]


def test_a_result_finds_its_call_under_any_name_for_the_id(shown):
    def row(turns, key):
        results = [result("Two", **{key: "b"}), result("One", **{key: "a"})]
        return GOOD | {"prompt": [user("?"), *turns, *results]}

    def calls(key, **others):
        return [assistant(tool_calls=[{"name": "find", key: id_, **others} for id_ in "ab"])]

    rows = [row(calls(key), key) for key in ("call_id", "tool_call_id", "toolCallId")]
    rows += [row(calls("call_id", id="fc_1"), "call_id"), row(calls("name"), "tool_name")]
    apart = [{"role": "tool_call", "content": '{"name": "find"}', "id": id_} for id_ in "ab"]
    for line in shown([*rows, row(apart, "tool_call_id")])[:-1]:
        assert line["prompt"].index("One") < line["prompt"].index("Two")


def test_a_stored_call_loses_no_argument(shown):
    calls = [{"name": "find", "args": {"q": "a"}}, {"name": "find", "q": "a"}]
    read, flat, _ = shown([{"messages": [user("?"), assistant(tool_calls=[c])]} for c in calls])
    assert taught(read) == written("find", q="a") and "has 'q'" in flat["cause"]


def calling(name, **arguments):
    call = {"function": {"name": name, "arguments": arguments}}
    return {"messages": [user("?"), assistant(tool_calls=[call])]}


def test_a_null_argument_is_kept_and_none_is_invented(shown, tmp_path):
    rows = [calling("find", q=None, near={"x": None}), calling("find", q="a", box=None)]
    rows[1]["tools"] = [FIND]
    kept, padded, _ = shown(rows)
    assert taught(kept) == written("find", q=None, near={"x": None})
    assert taught(padded) == written("find", q="a")

    needs_q = json.dumps([FIND | {"parameters": PARAMETERS | {"required": ["q"]}}])
    rows = [calling("find", q=None), calling("find", q="a"), calling("zoom", box={"x": 1})]
    rows += [calling("zoom", box={"y": 1})]
    table = pyarrow.Table.from_pylist([row | {"tools": needs_q} for row in rows])
    pyarrow.parquet.write_table(table, tmp_path / "calls.parquet")
    assert [taught(line) for line in shown(tmp_path / "calls.parquet")] == [
        written("find", q=None),
        written("find", q="a"),
        written("zoom", box={"x": 1}),
        written("zoom", box={"y": 1}),
    ]


def test_reasoning_before_a_stored_call_is_learnt(shown):
    thought, call = "<think>\nHm.\n</think>\n\n", written("find", q="owls")
    bare = json.dumps({"name": "find", "arguments": {"q": "owls"}})
    turns = [{"from": "function_call", "value": thought + text} for text in (bare, call)]
    turns += [assistant(thought, tool_calls=[bare])]
    turns += [{"from": "function_call", "value": f"{thought}Let me look.\n{call}"}]
    for line in shown([{"conversations": [user("?"), turn]} for turn in turns])[:-1]:
        assert taught(line).startswith(thought) and taught(line).endswith(call)


@pytest.mark.parametrize("family", cases(["idefics3", "internvl", "qwen3_vl"], "idefics3"))
def test_a_tag_in_an_answer_is_text(shown, family):
    text, page = "Use <video> or <audio>, not <image>.", "<video>Old.</video>"
    rows = [
        {"prompt": "How?", "answer": text},
        {"prompt": "How?", "completion": text, "images": [picture(0)]},
        {"messages": [user("<image>How?"), assistant(text)], "images": [picture(0)]},
        {"prompt": [user("How?"), assistant(text), user("Again.")], "answer": text},
    ]
    called = [user("?"), assistant(tool_calls=[{"name": "find"}])]
    rows += [{"prompt": [*called, result(given)], "answer": "A"} for given in (page, "<image>")]
    *lines, html, lacking, _ = shown(rows, family=family)
    assert [taught(line) for line in lines] == [text] * 4 and text in lines[3]["prompt"]
    assert page in html["prompt"] and "1 <image> tag" in lacking["cause"]


@pytest.mark.parametrize(
    "template",
    cases(["gemma4_v10", "glm4moe", "mistral_medium_3_5", "llama3_1"], "gemma4_v10", "glm4moe"),
)
def test_a_tools_column_teaches_the_form_that_episodes_read(shown, template):
    (line, _) = shown([calling("find", q="owls") | {"tools": [FIND]}], template=template)
    assert written("find", q="owls") in taught(line) and "write <tool_call>{" in line["prompt"]


def test_the_larger_gemma_4_learns_an_answer_and_one_block_of_reasoning(shown):
    rows = [{"prompt": "Is it red?", "answer": "Yes."}]
    rows += [{"prompt": "Is it red?", "answer": "<think>Hm.</think>Yes.", "enable_thinking": True}]
    rows += [{"messages": [user("?"), assistant("Yes.", reasoning_content="Hm.")]}]
    plain, thinking, switched_off, _ = shown(rows, template="gemma4_v10")
    assert taught(plain) == "Yes.<turn|>"
    assert plain["prompt"].endswith("<|channel>thought\n<channel|>")
    assert taught(thinking) == "<|channel>thought\nHm.\n<channel|>Yes.<turn|>"
    assert "thinking off" in switched_off["cause"]


@pytest.mark.parametrize(("algorithm", "megabytes"), [("sft", 1), ("grpo", 1), extra("grpo", 50)])
def test_a_huge_row_is_bad_and_is_never_tokenised(shown, monkeypatch, algorithm, megabytes):
    def short_only(tokenizer, text, *args, **options):
        assert len(str(text)) < 100_000, "a huge text reached the tokenizer"
        return encode(tokenizer, text, *args, **options)

    encode = transformers.TokenizersBackend._encode_plus
    monkeypatch.setattr(transformers.TokenizersBackend, "_encode_plus", short_only)
    huge, long = "word " * 200_000, "word " * 30_000  # The second could fit, in longer tokens.
    rows = [GOOD | {"prompt": text} for text in (huge * megabytes, long)]
    rows += [GOOD | {"prompt": f"[{'1+' * 500_000 * megabytes}1]"}]  # Nor parsed as Python.
    rows += [GOOD | {"system": huge}, GOOD | {"tools": [FIND | {"description": huge}]}]
    if algorithm == "sft":
        rows += [GOOD | {"answer": huge}, GOOD | {"completion": long}, calling("find", q=huge)]
        rows += [{"messages": [user("?"), assistant("A", reasoning_content=long)]}]
    for line in shown(rows, "data.max_prompt_tokens=16000", algorithm=algorithm)[:-1]:
        assert "far over" in line["cause"] and "data.max_prompt_tokens" in line["cause"]


ALL_OF_THEM = """
def whole(completions: list[str], answer, **columns):
    return [float(all(one in text for one in own)) for text, own in zip(completions, answer)]
"""


def test_check_tries_rewards_on_one_text_of_a_list_and_on_all(shown, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(ALL_OF_THEM)
    rows = write_jsonl(tmp_path / "vqa.jsonl", [{"prompt": "Where?", "answer": ["Oslo", "Norway"]}])
    shown(rows, f"reward.functions=[anls,accuracy,{tmp_path}/mine.py:whole]", algorithm="grpo")
    said = capsys.readouterr().out
    assert "own answer: 2\n" in said and "alike" not in said
