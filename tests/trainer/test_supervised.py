"""`algorithm=sft`, against plain transformers' own cross-entropy."""

import json
from importlib import resources

import pytest
import torch

import rlvlm
from rlvlm.chat.demonstrations import DemonstrationEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.settings.data import DataSettings
from tests.conftest import extra
from tests.episodes import call, follow
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row, picture, video_row
from tests.runs import comparable, metrics, recorded_gradients, rollouts, small_run, stop_before
from tests.tiny import template as chat_template

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
ZOOM = {"name": "zoom", "arguments": {"box": [0, 0, 500, 500]}}


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


CHATS = [
    {"messages": chat("Name a number.", "Seven.")},
    {"messages": chat("<image>What?", "A cat.", "Sure?", "Yes."), "images": [picture(0)]},
    {
        "messages": chat("Hi.", "Hello.", "See <image> and <image>.", "Two.", "<image>", "Three."),
        "images": [picture(1, (32, 64)), picture(2, (32, 32)), picture(3, (64, 32))],
    },
]


@pytest.fixture
def run(tiny, tmp_path):
    return [*small_run(tiny("qwen3_vl"), tmp_path), "algorithm=sft", "data.shuffle=false"]


def cross_entropy(path, rows):
    """transformers' loss on each whole conversation, with labels on the assistant's tokens."""
    oracle, total, count = Oracle(path), 0, 0
    for row in rows:
        messages = [
            {"role": turn["role"], "content": oracle.parts(turn["content"])}
            for turn in row["messages"]
        ]
        text = oracle.processor.apply_chat_template(messages, tokenize=False)
        inputs = oracle.process(text, row.get("images", []), row.get("videos", []))
        tokenizer, ids = oracle.processor.tokenizer, inputs["input_ids"][0].tolist()
        header = tokenizer.encode("<|im_start|>assistant\n")
        labels = torch.full((1, len(ids)), -100)
        for start in range(len(header), len(ids)):
            if ids[start - len(header) : start] == header:
                end = ids.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), start) + 1
                labels[0, start:end] = torch.tensor(ids[start:end])
        tokens = int((labels >= 0).sum())
        total, count = total + oracle.model(**inputs, labels=labels).loss * tokens, count + tokens
    (total / count).backward()
    return (total / count).item(), gradients(oracle.model)


@pytest.mark.parametrize(
    ("family", "shared"),
    [
        ("qwen3_vl", True),
        ("idefics3", True),
        extra("qwen2_5_vl", False),
        extra("qwen2_5_vl", True),
        extra("qwen3_vl", False),
        extra("llava", True),
    ],
)
def test_loss_and_gradients_equal_plain_cross_entropy(tiny, run, monkeypatch, family, shared):
    clip = {
        "messages": chat("Hi.", "Hello.", "<video>What?", "It moves."),
        "videos": video_row()["videos"],
    }
    rows, found = CHATS + [clip] * ("qwen" in family), recorded_gradients(monkeypatch)
    own = [f"model.path={tiny(family)}", f"actor.share_prefix={shared}", "trainer.steps=1"]
    own += [f"trainer.prompts_per_step={len(rows)}", "actor.micro_batch_tokens=150"]
    own += ["rollout.temperature=0.5", "rollout.top_k=3"]  # These are only for sampling.
    (line,) = metrics(rlvlm.train([*run, *own], train_data=rows))
    loss, expected = cross_entropy(tiny(family), rows)
    error = relative_error(found[0], expected)
    print(f"{family}: loss {abs(line['loss'] / loss - 1):.1e}, gradients {error:.1e}")
    assert line["loss"] == pytest.approx(loss, rel=1e-5) and error < 1e-4
    assert not line.keys() & {"time/rollout", "time/sync", "reward/mean", "mismatch/mean_abs"}


def test_a_tool_trace_has_the_ids_of_the_episode_that_it_shows(run, tmp_path, monkeypatch):
    row, tools = image_row(size=(64, 64)), ["env.tools=[zoom]", "trainer.steps=1"]
    tools += ["trainer.prompts_per_step=1", "rollout.max_tokens=200"]
    follow(
        monkeypatch,
        lambda row, sample, turn: ["Hm.\n" + call("zoom", **ZOOM["arguments"]), "7"][turn],
    )
    played = rlvlm.train([*run, *tools, "algorithm=grpo", "algorithm.kl_coef=0"], train_data=[row])
    messages = [
        {"role": "user", "content": "<image>What is this?"},
        {"role": "assistant", "content": "Hm.", "tool_calls": [{"function": ZOOM}]},
        {"role": "tool", "content": "<image>"},
        {"role": "assistant", "content": "7"},
    ]
    trace = {
        "messages": messages,
        "images": [*row["images"], row["images"][0].crop((0, 0, 32, 32))],
    }
    shown = rlvlm.train([*run, *tools, f"trainer.output_dir={tmp_path}/sft"], train_data=[trace])
    for name in ("prompt", "completion_ids", "sampled", "turns"):
        assert rollouts(shown, 1)[0][name] == rollouts(played, 1)[0][name], name


def test_it_validates_resumes_and_its_model_starts_the_next_run(run, tmp_path, capsys):
    run += [f"data.val={tmp_path}/rows.jsonl", "trainer.steps=4", "trainer.val_every=2"]
    run += ["model.lora.rank=4", "actor.lr=3e-2", "trainer.save_every=1", "rollout.max_tokens=2"]
    run += ["reward.functions=[accuracy]"]
    whole = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/whole"])
    stop_before(3, run)
    folder = rlvlm.train(run)
    assert comparable(metrics(folder)) == comparable(metrics(whole))
    assert [line["val/reward"] for line in metrics(folder)[::4]] == [0, 1]
    after = [f"model.path={folder}/model", f"trainer.output_dir={tmp_path}/next", "algorithm=grpo"]
    after += ["trainer.steps=1", "model.lora.rank=0", "algorithm.kl_coef=0"]
    assert metrics(rlvlm.train([*run, *after]))[0]["val/reward"] == 1


def test_check_shows_what_is_learnt_and_starts_no_rollout(run, capsys):
    found, said = rlvlm.check(run, train_data=CHATS), capsys.readouterr().out
    assert (
        found["loss"].keys() == {"text", "image", "multi-image"} and min(found["loss"].values()) > 4
    )
    assert "Seven.<|im_end|>" in said and "rollout:" not in said


@pytest.fixture
def learnt(tiny):
    def texts(row, template=None, longest=2**31, **settings):
        """The episode's segments, with a * before each that is learnt."""
        chat = template
        if template and "{" not in template:
            chat = (resources.files("trl") / f"chat_templates/{template}.jinja").read_text()
        spec, data = (
            ModelSpec(ModelSettings(tiny("qwen3_vl"), chat_template=chat)),
            DataSettings(**settings),
        )
        built = open_rows([row], data, "data.train", supervised=True)[0]
        segments = (
            DemonstrationEncoder(spec, data, longest=longest).encode(built).episodes[0].segments
        )
        shown = ["*" * s.sampled + spec.tokenizer.decode(s.ids.tolist()) for s in segments]
        return [text.replace("<|im_end|>", "$").replace("<|im_start|>", "^") for text in shown]

    return texts


def marked(**mark):
    return {"messages": [*chat("a", "b", "c"), chat("", "d")[1] | mark, *chat("e", "f")]}


CALLS = {"role": "assistant", "tool_calls": [{"function": ZOOM}]}
WRITTEN = f"*<tool_call>{json.dumps(ZOOM)}</tool_call>$"
BETWEEN = "\n^user\n{}$\n^assistant\n".format
SKIPPED = ["*b$", BETWEEN("c"), "d$", BETWEEN("e"), "*f$"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"problem": "a", "answer": 7}, ["*7$"]),
        ({"problem": "a", "answer": "b<|im_end|>"}, ["*b$"]),
        ({"problem": "a", "answer": [1, 2]}, ["*[1, 2]$"]),
        ({"problem": "a", "answer": ["cat", "cat"]}, ["*cat$"]),
        ({"messages": chat("a", "So 7."), "answer": 7}, ["*So 7.$"]),
        ({"prompt": chat("a", "b", "c"), "answer": 7}, ["*7$"]),
        ({"prompt": chat("a", "It is "), "answer": 7}, ["*7$"]),
        ({"prompt": chat("a", "b")}, ["*b$"]),
        ({"prompt": "a", "completion": "b", "answer": 7}, ["*b$"]),
        ({"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}, ["*d$"]),
        ({"messages": chat("c", "d"), "history": [["a", "b"]]}, ["*b$", BETWEEN("c"), "*d$"]),
        (marked(weight=0), SKIPPED),
        (marked(loss=False), SKIPPED),
        (marked(loss_scale=0), SKIPPED),
        ({"messages": [*chat("a"), CALLS]}, [WRITTEN]),
        ({"messages": [*chat("a"), CALLS, {"role": "tool", "content": "x"}]}, [WRITTEN]),
    ],
)
def test_what_each_form_of_row_teaches(learnt, row, expected):
    assert learnt(row) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a"}, "no answer to learn"),
        ({"prompt": "a", "completion": "b", "label": False}, "label is false"),
        ({"messages": chat("a", "b"), "kto_tag": False}, "kto_tag is false"),
        ({"messages": [*chat("a", "b"), CALLS | {"loss": False}]}, "only a part"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "", "weight": 1}]}, "is empty"),
        ({"messages": chat("a", "b", "c")}, "no answer to learn"),
        ({"prompt": "a", "answer": ["cat", "dog"]}, "list of 2 texts"),
        ({"messages": chat("a", " ")}, "is empty"),
        ({"messages": chat("", "b", "c", "d")[1:]}, "no user turn"),
        ({"messages": chat("a", "b") + chat("", "c")[1:]}, "two assistant turns"),
        ({"messages": chat("a", "<image>"), "images": [picture(0)]}, "holds media"),
        ({"prompt": "a", "answer": "<|image_pad|>"}, "reserves for media"),
        ({"prompt": "a", "answer": "b<|im_end|>c"}, "would stop"),
        ({"prompt": "a", "answer": "b" * 99}, "data.max_prompt_tokens and rollout.max_tokens"),
    ],
)
def test_a_row_that_teaches_nothing_usable_is_bad(learnt, row, cause):
    with pytest.raises(BadRow, match=cause):
        learnt(row, longest=100)


def test_a_demonstration_needs_no_room_for_a_sampled_answer(tiny):
    spec, data = ModelSpec(ModelSettings(tiny("llama"))), DataSettings()
    row = open_rows([{"prompt": "a", "answer": "b"}], data, "data.train", supervised=True)[0]
    assert DemonstrationEncoder(spec, data, spec.context_length).encode(row).episodes[0].text == "b"


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_5_think", "qwen2_5_vl"])
@pytest.mark.parametrize("apart", [False, True])
def test_the_reasoning_of_every_turn_is_learnt_once(learnt, template, apart):
    def turn(thought, text):
        inline = {"content": f"<think>\n{thought}\n</think>\n\n{text}"}
        return {"role": "assistant"} | (
            {"content": text, "reasoning_content": thought} if apart else inline
        )

    messages = [*chat("a"), turn("First.", "b"), *chat("c"), turn("Second.", "d")]
    first, between, second = learnt({"messages": messages}, template)
    start = "*" if between.endswith("<think>\n") else "*<think>\n"
    assert (first, second) == (f"{start}First.\n</think>\n\nb$", f"{start}Second.\n</think>\n\nd$")


def test_a_prefill_is_not_learnt_again(learnt):
    for answer in ("So: 7", "7"):
        assert learnt({"prompt": "a", "answer": answer}, prefill="So: ") == ["*7$"]


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_5_think"])
def test_reasoning_that_the_prompt_opens_is_closed_once(learnt, template):
    for answer, rest in (("<think>Hm.</think>7", "Hm.</think>7"), ("7", "</think>7")):
        (text,) = learnt({"prompt": "a", "answer": answer}, template, prefill="<think>")
        assert text.replace("\n", "") == f"*{rest}$"


def test_the_prompt_template_is_for_the_prompt_and_completion_can_be_ignored(learnt):
    row, options = {"messages": chat("a", "b", "c", "d")}, {"prompt_template": "{{ content }}!"}
    assert learnt(row, **options) == ["*b$", BETWEEN("c"), "*d$"]
    assert (
        open_rows([row], DataSettings(**options), "", supervised=True)[0].messages[0]["content"][0][
            "text"
        ]
        == "a!"
    )
    assert learnt({"prompt": "a", "completion": "b", "answer": 7}, ignore=["completion"]) == ["*7$"]


def test_a_template_loses_neither_its_form_of_call_nor_a_name_nor_reasoning(learnt):
    trace = {"messages": [*chat("a"), CALLS, {"role": "tool", "content": "x"}, chat("", "7")[1]]}
    assert "<function=zoom>" in learnt(trace, "nemotron_3_nano")[0]
    names = "{{ ' ' + m.name if m.role == 'tool' else '' }}\n{% for c in m.tool_calls or [] %}"
    names += "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    assert "^tool zoom" in learnt(trace, chat_template().replace("\n", names, 1))[1]
    thought = {"messages": [*chat("a"), chat("", "7")[1] | {"reasoning_content": "Hm."}]}
    assert "Hm." in learnt(thought, "gemma4")[0]  # Its own channel is only for a call's reasoning.
