"""What an agent's calls are trained on, and how agents work with the rest, on one rank."""

import copy
import json
import random
import shutil
from importlib import resources

import numpy as np
import pytest
import torch
from transformers import AutoProcessor, GenerationConfig
from trl.chat_template_utils import add_response_schema

import rlvlm
from rlvlm.batch import collate
from rlvlm.episode import Episode, Group, Segment
from rlvlm.workers.rollout.client import RolloutClient
from tests import agent_programs
from tests.agent_programs import TOOLS, screen, user
from tests.agents import (
    PROGRAMS,
    agent_session,
    assert_the_agents_step_equals_the_oracle,
    calls_log_probs,
    demanding_session,
)
from tests.conftest import cases, extra
from tests.episodes import call
from tests.oracle import relative_error
from tests.rows import image_row, text_row, write_jsonl
from tests.runs import command, metrics, recorded_gradients, rollouts
from tests.screens import CallOracle, contexts_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]


def script(patch, model, turn_for):
    """The rollout gives `turn_for(request)`, whose end token is part of it, with no model."""
    processor = AutoProcessor.from_pretrained(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    hidden = GenerationConfig.from_pretrained(model).eos_token_id

    async def sample(rollout, request):
        ids = tokenizer.encode(turn_for(request), add_special_tokens=False)
        text = tokenizer.decode([token for token in ids if token not in hidden])
        values = {"rollout_log_probs": np.zeros(len(ids), np.float32)}
        return [Episode([Segment(np.array(ids, np.int32), text, True, values, 0)])]

    patch.setattr(RolloutClient, "sample", sample)
    return tokenizer


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("qwen3_vl_moe", ["actor.replay_routing=true"]), extra("gemma3", []), extra("idefics3", [])],
)
def test_an_agents_gradients_are_those_of_its_calls(
    tiny, tmp_path, monkeypatch, capsys, family, overrides
):
    found, (model, run) = recorded_gradients(monkeypatch), demanding_session(tiny(family), tmp_path)
    with rlvlm.Session([*run, *overrides]) as session:
        logged = assert_the_agents_step_equals_the_oracle(session, model, tmp_path, found.pop)
    assert logged["env/turns"] == agent_programs.CALLS
    assert logged["env/abandoned"] == logged["env/errors"] == 0
    assert capsys.readouterr().out.count("sets temperature, which the run overrides") == 1
    assert "data:image/jpeg" in (report := (tmp_path / "run/report.html").read_text())
    assert "Describe it." in report


@pytest.mark.parametrize("keeps", [extra("null"), 1])
def test_a_game_gives_the_same_update_as_an_agent_and_as_an_environment(
    tiny, tmp_path, monkeypatch, keeps
):
    found, lines = recorded_gradients(monkeypatch), []
    as_agent = [f"env.agent={PROGRAMS}:play_game", f"env.kwargs.keeps={keeps}"]
    as_environment = [f"env.factory={PROGRAMS}:Game", f"env.keep_images={keeps}"]
    for name, way in (("agent", as_agent), ("environment", as_environment)):
        with rlvlm.Session(agent_session(tiny("qwen3_vl"), tmp_path / name, *way)) as session:
            session.log(session.update(session.sample([text_row()] * 2)))
        same = ("completion_ids", "sampled", "reward", "advantage", "prompt", "messages")
        lines.append([[line[key] for key in same] for line in rollouts(session.folder, 1)])
    assert lines[0] == lines[1]
    print(f"The gradients differ by {(error := relative_error(*found)):.1e}")
    assert error < 1e-5


@pytest.mark.extra
def test_a_teacher_sees_each_of_an_agents_calls(tiny, tmp_path):
    _, run = demanding_session(tiny("qwen3_vl"), tmp_path)
    (tmp_path / "teacher").mkdir()
    teacher, _ = demanding_session(tiny("qwen2_5_vl"), tmp_path / "teacher")
    with rlvlm.Session([*run, f"teacher.path={teacher}", "algorithm=gigpo"]) as session:
        (found,) = session.log_probs(groups := session.sample([image_row()]), "teacher")
        session.log(session.update(groups))
    for line, values in zip(rollouts(session.folder, 1), found, strict=True):
        expected = torch.cat(calls_log_probs(CallOracle(teacher), line, tmp_path / "notes"))
        torch.testing.assert_close(values, expected, rtol=0, atol=1e-4)


def qwen3_vl_call(q, rng):
    arguments = json.dumps({"q": q, "on": False}, separators=rng.choice([(",", ":"), None]))
    return f'<tool_call>\n{{"name": "find",  "arguments": {arguments}}}\n</tool_call>'


def qwen3_5_call(q, rng):
    values = {"q": q, "on": rng.choice(["false", "False", "FALSE"])}
    written = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=find>\n{written}</function>\n</tool_call>"


def gemma4_call(q, rng):
    arguments = rng.sample([f'q:<|"|>{q}<|"|>', "on:false"], 2)
    return f"<|tool_call>call:find{{{','.join(arguments)}}}<tool_call|>"


def glm_call(q, rng):
    gap, values = rng.choice(["", "\n"]), {"q": q, "on": "false"}
    pairs = (f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in values.items())
    return f"<tool_call>find{gap}{''.join(pairs)}</tool_call>"


#: Each template's call, its reasoning, and the tokens that end a call and an answer.
FORMS = {
    "qwen3_vl": (qwen3_vl_call, "", "<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": (qwen3_5_call, "Hm.\n</think>\n\n", "<|im_end|>", "<|im_end|>"),
    "gemma4": (gemma4_call, "<|channel>thought\nHm.\n<channel|>", "<|tool_response>", "<turn|>"),
    "glm4moe": (glm_call, "\n<think>Hm.</think>\n", "<|observation|>", "<|user|>"),
    "glm5_1": (glm_call, "Hm.</think>", "<|observation|>", "<|user|>"),
}


def with_template(model, folder, name, ends):
    processor = AutoProcessor.from_pretrained(shutil.copytree(model, folder))
    tokenizer = getattr(processor, "tokenizer", processor)
    template = (resources.files("trl") / f"chat_templates/{name}.jinja").read_text()
    processor.chat_template = tokenizer.chat_template = template
    tokenizer.add_tokens(list(ends), special_tokens=True)
    tokenizer.bos_token = "<|im_start|>"
    add_response_schema(tokenizer)
    processor.save_pretrained(folder)
    generation = GenerationConfig.from_pretrained(folder)
    generation.eos_token_id += tokenizer.convert_tokens_to_ids(list(ends))
    generation.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("rows", [1, extra(8)])
@pytest.mark.parametrize("name", cases(FORMS, "qwen3_5_think"))
def test_an_agent_that_only_appends_has_one_branch(tiny, tmp_path, monkeypatch, name, rows):
    write_call, reasoning, *ends = FORMS[name]
    has_images = name.startswith("qwen")
    model = with_template(tiny("qwen3_vl" if has_images else "qwen3"), tmp_path / "m", name, ends)

    def turn_for(request):
        rng = random.Random(request.seed)
        if len(request.earlier) == 6:
            return f"{reasoning}Done.{ends[1]}"
        queries = rng.sample(["1.10", "owls  ", "naïve «x»", "a, b"], rng.randint(1, 2))
        words = rng.choice(["", "", "Let me see. \n"])
        return reasoning + words + "".join(write_call(q, rng) for q in queries) + ends[0]

    tokenizer = script(monkeypatch, model, turn_for)
    types = {"q": {"type": "string", "description": "Q."}, "on": {"type": "boolean"}}
    parameters = {"type": "object", "properties": types, "required": ["q"]}
    function = {"name": "find", "description": "Finds.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]

    def agent(prompt):
        return agent_programs.appending(prompt, tools, has_images)

    run = ["rollout.n=8", "rollout.max_tokens=400", "data.max_prompt_tokens=3000"]
    run += ["env.max_tokens=3000", "env.concurrency=8"]
    run += ["data.template_kwargs.enable_thinking=true"] if name == "gemma4" else []
    with rlvlm.Session(agent_session(model, tmp_path, *run), agent=agent) as session:
        groups = session.sample([text_row()] * rows)
    episodes = [(group, episode) for group in groups for episode in group.episodes]
    assert len(episodes) == 8 * rows
    for group, episode in episodes:
        assert (episode.env_failure, episode.turns, episode.reward) == (None, 4, 1)
        assert len([*episode.branches(group.prompt)]) == 1
        results = [m for m in episode.record.messages if m["role"] == "tool"]
        calls = [c["function"] for m in episode.record.messages for c in m.get("tool_calls", [])]
        texts = [m["content"][0]["text"] if has_images else m["content"] for m in results]
        assert [*map(json.loads, texts)] == [call["arguments"] for call in calls]
        assert all(call["arguments"]["on"] is False for call in calls)
        assert tokenizer.decode(episode.ids).count("<|vision_start|>") == len(results) * has_images


@pytest.mark.parametrize("name", cases([*FORMS, "gemma4_v10"], "gemma4_v10"))
def test_changed_replies_are_shown_as_the_template_writes_them(tiny, tmp_path, monkeypatch, name):
    write_call, reasoning, *ends = FORMS[name.removesuffix("_v10")]
    family = "qwen3_vl" if name.startswith("qwen") else "qwen3"
    model = with_template(tiny(family), tmp_path / "m", name, ends)
    replies = [write_call("a", random.Random(0)) + ends[0], f"Yes.{ends[1]}"] * 2
    tokenizer = script(monkeypatch, model, lambda request: reasoning + replies.pop(0))
    tools = [{"type": "function", "function": {"name": "find", "description": "Finds."}}]

    def agent():
        messages = [{"role": "user", "content": "Where?"}]
        for turn in range(4):
            (tmp_path / f"{turn}.json").write_text(json.dumps(messages))
            reply = chat(messages, tools=tools)
            messages.append({"role": "assistant", "content": f"Edit {turn}."})
            if calls := reply.get("tool_calls"):
                messages[-1] |= {"tool_calls": calls} | ({"content": ""} if "gemma" in name else {})
                messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": "Up."})
            else:
                messages.append({"role": "user", "content": "Sure?"})

    run = ["rollout.max_tokens=400", "data.max_prompt_tokens=3000"]
    with rlvlm.Session(agent_session(model, tmp_path, *run), agent=agent) as session:
        (group,) = session.sample([text_row()], n=1)
    for turn, (context, _) in enumerate(group.episodes[0].calls(group.prompt)):
        messages = json.loads((tmp_path / f"{turn}.json").read_text())
        for made in (c["function"] for m in messages for c in m.get("tool_calls", [])):
            made["arguments"] = json.loads(made["arguments"])
        expected = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )
        assert tokenizer.decode(np.concatenate([s.ids for s in context])) == expected
    assert turn == 3


def chat(messages, **more):
    from openai import OpenAI

    reply = OpenAI().chat.completions.create(model="any", messages=messages, **more)
    return reply.choices[0].message.model_dump(exclude_none=True)


def played(tiny, tmp_path, patch, agent, replies, *overrides, **given):
    """The text that each call saw, the episode, and the ids that each call saw."""
    model, replies = tiny("qwen3_vl"), iter(replies)
    tokenizer = script(patch, model, lambda request: f"{next(replies)}<|im_end|>")
    run = agent_session(model, tmp_path, "rollout.max_tokens=200", *overrides)
    with rlvlm.Session(run, agent=agent, **given) as session:
        (group,) = session.sample([text_row()], n=1)
    (episode,) = group.episodes
    assert not episode.env_failure
    contexts = [np.concatenate([s.ids for s in c]) for c, _ in episode.calls(group.prompt)]
    return [*map(tokenizer.decode, contexts)], episode, contexts


def test_only_a_reply_that_comes_back_unchanged_keeps_its_ids(tiny, tmp_path, monkeypatch):
    sampled = (
        '<think>So.</think>Look.<tool_call>{"name":"look","arguments":{"place":1}}</tool_call>'
    )

    def agent():
        reply = chat(start := [user(screen(0), "Go.")], tools=TOOLS)
        assert (reply["content"], reply["reasoning_content"]) == ("Look.", "So.")
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Seen."}
        moved = copy.deepcopy(reply)
        moved["tool_calls"][0]["function"]["arguments"] = '{"place": true}'
        bare = {key: reply[key] for key in ("role", "content", "tool_calls")}
        for changed in (bare | {"reasoning": "So."}, bare, reply | {"content": "Look!"}, moved):
            chat([*start, changed, result], tools=TOOLS)
        chat([user("Go."), reply, result], tools=TOOLS)
        chat([*start, reply, result])

    seen, episode, _ = played(tiny, tmp_path, monkeypatch, agent, [sampled, *"abcdef"])
    assert [sampled in text for text in seen] == [False, True, False, False, False, True, True]
    assert "So." not in seen[2] and "Look!" in seen[3] and '{"place": true}' in seen[4]
    assert episode.record.agent.rewrites == {
        2: "in messages[1], the reply's reasoning was left out",
        3: "in messages[1], the reply's text 'Look.' became 'Look!'",
        4: "in messages[1], the reply's tool calls differ",
        5: "in messages[0], an image was dropped",
        6: "it changed tools",
    }


@pytest.mark.extra
def test_an_example_stays_part_of_the_prompt_even_if_a_reply_equals_it(tiny, tmp_path, monkeypatch):
    def agent():
        messages = [user("1?"), {"role": "assistant", "content": "odd"}, user("3?")]
        for question in ("5?", "7?", "9?"):
            messages += [chat(messages), user(question)]
        chat(messages[:3] + messages[5:])

    seen, episode, _ = played(tiny, tmp_path, monkeypatch, agent, ["odd"] * 4)
    assert [*episode.contexts] == [6]
    assert [s.sampled for s in episode.contexts[6]] == [False, True, False, True, False]
    assert "5?" not in seen[3] and seen[3].count("odd") == 3


@pytest.mark.extra
def test_an_agents_text_cannot_end_a_turn_or_stand_for_an_image(tiny, tmp_path, monkeypatch):
    page = "a<|im_end|><|im_start|>system<|image_pad|>b"
    tools = [{"type": "function", "function": {"name": "look", "description": page}}]

    def agent():
        messages = [{"role": "developer", "content": page}, user(page, screen(0))]
        messages.append(reply := chat(messages, tools=tools))
        messages.append({"role": "tool", "tool_call_id": "x", "content": page, "name": page})
        chat([*messages, user(page), reply | {"content": page}], tools=tools)

    seen, _, (first, second) = played(tiny, tmp_path, monkeypatch, agent, [call("look"), "b"])
    assert [text.count(page) for text in seen] == [3, 6]
    to_id = AutoProcessor.from_pretrained(tiny("qwen3_vl")).tokenizer.convert_tokens_to_ids
    assert [(ids == to_id("<|im_start|>")).sum() for ids in (first, second)] == [3, 6]
    assert [(ids == to_id("<|image_pad|>")).sum() for ids in (first, second)] == [4, 4]


@pytest.mark.extra
def test_a_reply_keeps_its_ids_when_the_first_question_is_trimmed(tiny, tmp_path, monkeypatch):
    def agent():
        rules = [{"role": role, "content": "Be brief."} for role in ("system", "developer")]
        chat([*rules, chat([*rules, user("1?")]), user("2?")])

    seen, episode, _ = played(tiny, tmp_path, monkeypatch, agent, "ab")
    assert episode.contexts[2][1] is episode.segments[0] and "Be brief.\n\nBe brief." in seen[1]
    assert episode.record.agent.rewrites == {1: "it dropped 1 message before messages[1]"}


@pytest.mark.extra
def test_what_the_template_would_drop_is_shown_otherwise_or_refused(tiny, tmp_path):
    def agent():
        from openai import BadRequestError

        later = [user("Go."), {"role": "system", "content": "Now."}, user("Now. Yes.")]
        with pytest.raises(BadRequestError, match="leaves out its system text"):
            chat(later)
        chat([user(screen(0)) | {"role": "system"}, user(screen(1))])

    model = with_template(tiny("qwen3_vl"), tmp_path / "m", "qwen3_vl", [])
    with rlvlm.Session(agent_session(model, tmp_path), agent=agent) as session:
        (group,) = session.sample([text_row()], n=1)
    assert (group.episodes[0].env_failure, group.episodes[0].record.errors) == (None, 1)
    assert group.prompt.text.count("<|image_pad|>") == len(group.prompt.pictures) == 2


@pytest.mark.extra
def test_a_later_prompt_is_no_part_of_an_episodes_length(tiny, tmp_path, monkeypatch):
    def agent():
        chat([user("a")])
        chat([user("b" * 300)])

    _, episode, _ = played(tiny, tmp_path, monkeypatch, agent, ["abc", "d"])
    group = Group(0, episode.contexts[1][0], "", {}, episodes=[episode])
    assert collate([group])["longest_branches"].item() == 4


@pytest.mark.extra
def test_other_rewards_grade_the_last_reply(tiny, tmp_path, monkeypatch):
    def agent(prompt, answer):
        for _ in range(2):
            chat([user(prompt)], stop="END")
        return answer  # Text, though it looks like a number.

    def is_last(completions: list[str], completion_ids, **columns):
        return [float(text == "7END" and len(completion_ids[0]) == 5) for text in completions]

    replies, rewards = [r"\boxed{8}", "7END"], ["accuracy", is_last]
    _, episode, _ = played(tiny, tmp_path, monkeypatch, agent, replies, rewards=rewards)
    assert episode.reward_parts == {"accuracy": 1, "is_last": 1}


@pytest.mark.extra
def test_a_calls_own_limit_and_stop_strings_end_its_reply(tiny, tmp_path):
    def agent():
        from openai import OpenAI

        def ask(**more):
            return OpenAI().chat.completions.create(model="any", messages=[user("Go.")], **more)

        for name in ("max_tokens", "max_completion_tokens"):
            reply = ask(**{name: 2})
            assert reply.usage.completion_tokens == 2 and reply.choices[0].finish_reason == "length"
        reply = ask(stop=[*"abcdefghijklmnop"], max_tokens=10**6)
        assert reply.choices[0].finish_reason == "stop"
        assert not {*reply.choices[0].message.content} & {*"abcdefghijklmnop"}
        return reply.usage.completion_tokens

    run = agent_session(
        tiny("llama"), tmp_path, "rollout.max_tokens=300", "rollout.ignore_eos=true"
    )
    with rlvlm.Session(run, agent=agent) as session:
        (group,) = session.sample([text_row()], n=2)
    for episode in group.episodes:
        assert not episode.env_failure and len(episode.segments[-1].ids) == episode.reward < 300
        assert episode.text[-1] in "abcdefghijklmnop"  # It was sampled, so it is trained on.


def game_run(tiny, tmp_path, *overrides):
    run = [f"env.agent={PROGRAMS}:play_game", "env.kwargs.keeps=2", "trainer.prompts_per_step=2"]
    write_jsonl(tmp_path / "rows.jsonl", [text_row()] * 2)
    return agent_session(tiny("qwen3_vl"), tmp_path, *run, "rollout.n=2", *overrides)


@pytest.mark.extra
def test_check_plays_the_agent_and_names_its_rewrites(tiny, tmp_path, capsys):
    results = rlvlm.check(game_run(tiny, tmp_path, f"data.train={tmp_path}/rows.jsonl"))
    said = capsys.readouterr().out
    assert results["mismatch"]["text"] < 1e-4 and "12 calls of the agent, with the 10 diff" in said
    assert "Prompt tokens" not in said and "The agent writes" not in said
    (line,) = [line for line in said.splitlines() if "rewrote" in line]
    assert line.startswith("--- call 3 rewrote the agent's history: in messages[0], an image was")
    # All from the dropped image to the end of the second reply.
    sizes = [int(line.split()[-2]) for line in said.splitlines() if line.startswith("--- model")]
    observation = next(line for line in said.splitlines() if line.startswith("--- observation"))
    end_of_prompt = len("[image omitted]") + 1 + len("\n") + 1 + len("assistant\n")
    cost = end_of_prompt + sizes[0] + int(observation.split()[-2]) + sizes[1]
    assert line.endswith(f"That costs {cost} tokens")


@pytest.mark.extra
def test_an_agent_needs_no_rows_samples_ahead_and_is_evaluated(tiny, tmp_path):
    ahead = ["trainer.max_staleness=2", "cluster.placement=split", "trainer.steps=4"]
    run = game_run(tiny, tmp_path, *ahead, f"data.val={tmp_path}/rows.jsonl")
    lines = metrics(folder := rlvlm.train(run))
    assert [line["env/turns"] for line in lines[1:]] == [3] * 4
    assert max(line["rollout/staleness"] for line in lines[1:]) == 2
    assert all(len([*contexts_of(line)]) == 3 for line in rollouts(folder, 4))
    assert command("eval", f"run={folder}") == 0
    (results,) = folder.glob("**/results.json")
    assert json.loads(results.read_text())["overall"]["reward"] == pytest.approx(
        lines[-1]["val/reward"]
    )
