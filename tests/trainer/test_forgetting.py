"""Windows of images, `context` and credit for each turn, on one rank."""

import copy
import statistics
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from transformers import Qwen3VLVisionModel as Tower

import rlvlm
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from tests.conftest import extra
from tests.episodes import call, follow
from tests.oracle import gradients, relative_error
from tests.rows import image_row, picture, text_row, video_row
from tests.runs import command, metrics, recorded_gradients, rollouts, small_run
from tests.screen_envs import SIZE, Screens, Stripping, Summarising
from tests.screens import (
    FOLDING,
    SLIDING,
    CallOracle,
    assert_one_step_equals_the_oracle,
    contexts_of,
    images_seen,
    screen_rows,
    screens_session,
)
from tests.sessions import tiny_session
from tests.tiny import QWEN_IMAGE, template

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
CUT = "actor.micro_batch_tokens=260"
PATCHES = 64  # The pixels in each.


@pytest.fixture
def tower_passes(monkeypatch):
    """A list that gets each pass's patches, and whether it has a graph."""
    passes, forward = [], Tower.forward

    def counting(tower, pixels, *args, **named):
        passes.append((len(pixels), torch.is_grad_enabled()))
        return forward(tower, pixels, *args, **named)

    monkeypatch.setattr(Tower, "forward", counting)
    return passes


def distinct_images(lines, window):
    rows = screen_rows()
    turns = (turn for line in lines for turn in images_seen(rows[line["row"]], line, window))
    return [*{image.tobytes(): image for turn in turns for image in turn}.values()]


def patches(images):
    return sum(image.width * image.height // PATCHES for image in images)


@pytest.mark.parametrize(("window", "budget"), [(SLIDING, 260), (FOLDING, 10**5)])
def test_each_image_needs_each_tower_once(
    tiny, tmp_path, monkeypatch, tower_passes, window, budget
):
    model, found = tiny("qwen3_vl"), recorded_gradients(monkeypatch)
    run = [*screens_session(model, tmp_path, window), f"actor.micro_batch_tokens={budget}"]
    with rlvlm.Session(run) as session:
        groups = session.sample(rows := screen_rows())
        in_rollout, tower_passes[:] = sum(count for count, _ in tower_passes), []
        session.log(logged := session.update(groups, lr=0))
        in_update = [*tower_passes]
    lines = rollouts(tmp_path / "run", 1)
    assert relative_error(found[0], CallOracle(model).expect(rows, lines, window)) < 1e-4
    images = distinct_images(lines, window)
    assert logged["actor/images_computed"] == len(images) and in_rollout == patches(images)
    assert sum(count for count, has_graph in in_update if has_graph) == patches(images)
    first_passes = sum(count for count, has_graph in in_update if not has_graph)
    assert 0 < first_passes <= patches(images) if budget == 260 else first_passes == 0
    if budget > 260:  # A trie of every call's tokens, but turns are shared only if they are equal.
        trie = set()
        for line in lines:
            seen = images_seen(rows[line["row"]], line, window)
            for (context, turn), pictures in zip(contexts_of(line), seen, strict=True):
                trie |= {*starts(line["row"], context + turn[:-1], pictures, model)}
        assert len(trie) <= logged["actor/tokens_computed"] <= len(trie) + 8


def starts(row, ids, images, model):
    """A hash of each of the sequence's starts, with its pixels."""
    placeholder, images = ModelSpec(ModelSettings(model)).config.image_token_id, iter(images)
    for before, token in zip([None, *ids], ids, strict=False):
        pixels = next(images).tobytes() if token == placeholder != before else None
        yield (row := hash((row, token, pixels)))


def by_rank(log_probs, old_log_probs, advantages, mask):
    """Each token's weight depends on all the others of its episode."""
    return -advantages * log_probs * log_probs.masked_fill(~mask, -1e9).softmax(1)


@pytest.mark.parametrize(
    ("overrides", "loss"),
    [
        (["algorithm=gspo", "algorithm.epochs=2", "algorithm.entropy_coef=0.1"], None),
        (["algorithm.kl_coef=0.1"], by_rank),
        (["algorithm=rloo"], None),
        extra(["algorithm.rollout_correction=sequence"], None),
    ],
)
def test_the_update_does_not_depend_on_the_cut(tiny, tmp_path, monkeypatch, overrides, loss):
    found, logged = recorded_gradients(monkeypatch), []
    for budget in (260, 10**5):
        run = [*screens_session(tiny("qwen3_vl"), tmp_path / str(budget), SLIDING), *overrides]
        with rlvlm.Session(
            [*run, f"actor.micro_batch_tokens={budget}", "trainer.max_mismatch=null"]
        ) as session:
            groups = session.sample(screen_rows()[:1])
            for turn in (s for e in groups[0].episodes for s in e.segments if s.sampled):
                turn.values["rollout_log_probs"] = (
                    turn.values["rollout_log_probs"] + turn.ids % 3 / 50
                )
            if loss:
                session.forward_backward(groups, loss)
            logged.append(session.optim_step() if loss else session.update(groups))
    half = len(found) // 2
    assert max(map(relative_error, found[:half], found[half:])) < 1e-4
    assert logged[0]["actor/tokens_computed"] > logged[1]["actor/tokens_computed"]
    for name in ("loss", "entropy", "kl", "clip_fraction", "actor/images_computed"):
        assert logged[0][name] == pytest.approx(logged[1][name], rel=1e-3, abs=1e-6), name


def test_a_frozen_tower_runs_only_in_the_rollout(tiny, tmp_path, monkeypatch, tower_passes):
    model, found = tiny("qwen3_vl"), recorded_gradients(monkeypatch)
    run = [*screens_session(model, tmp_path, SLIDING), CUT, "model.freeze_vision=true"]
    with rlvlm.Session(run) as session:
        for _ in range(2):
            session.log(session.update(session.sample(screen_rows()[:1]), lr=0))
        groups, tower_passes[:] = session.sample(rows := screen_rows()), []
        tower_passes.clear()
        session.log(logged := session.update(groups, lr=0))
    assert logged["actor/images_computed"] == 0 and not tower_passes
    expected = CallOracle(model).expect(rows, rollouts(tmp_path / "run", 3), SLIDING)
    language = [name for name in expected if "visual" not in name]
    assert relative_error(*({n: of[n] for n in language} for of in (found[2], expected))) < 1e-4


def test_a_teacher_sees_each_calls_own_context(tiny, tmp_path):
    teacher = tiny("qwen2_5_vl")
    run = [*screens_session(tiny("qwen3_vl"), tmp_path, FOLDING), CUT, f"teacher.path={teacher}"]
    with rlvlm.Session(run) as session:
        groups = session.sample(rows := screen_rows())
        found = session.log_probs(groups, "teacher")
        session.log(session.update(groups))
    oracle = CallOracle(teacher)
    for line in rollouts(tmp_path / "run", 1):
        expected = torch.cat(oracle.episode_log_probs(rows[line["row"]], line, FOLDING))
        torch.testing.assert_close(found[line["row"]][line["sample"]], expected, rtol=0, atol=1e-4)


@pytest.mark.extra
@pytest.mark.parametrize("overrides", [["actor.share_prefix=false"], ["model.lora.rank=4"]])
def test_plain_sequences_and_lora_agree_with_the_rollout(tiny, tmp_path, monkeypatch, overrides):
    model, found = tiny("qwen3_vl"), recorded_gradients(monkeypatch)
    with rlvlm.Session([*screens_session(model, tmp_path, SLIDING), CUT, *overrides]) as session:
        if "lora" in overrides[0]:
            logged = [session.update(session.sample(screen_rows())) for _ in range(2)]
            assert logged[1]["mismatch/mean_abs"] < 1e-4 < logged[1]["grad_norm"]
        else:
            assert_one_step_equals_the_oracle(session, model, SLIDING, lambda: found[0])


def seen_texts(tiny, tmp_path, patch, replies, *overrides, row=None, **given):
    """What each turn of one scripted episode saw, with an image as #, and the episode's line."""
    follow(patch, lambda row, sample, turn: replies[turn])
    model = tiny("qwen3_vl")
    run = [*tiny_session(model, tmp_path), "rollout.max_tokens=90", f"env.max_turns={len(replies)}"]
    with rlvlm.Session([*run, *overrides], **given) as session:
        groups = session.sample([row or {"prompt": "Go."}], n=1)
        groups[0].episodes[0].advantage = 1
        session.log(logged := session.update(groups))
    assert logged["mismatch/mean_abs"] < 1e-4
    (line,) = rollouts(tmp_path / "run", 1)
    return [*texts_of(line, model)], line


def texts_of(line, model):
    tokenizer = ModelSpec(ModelSettings(model)).tokenizer
    for context, _ in contexts_of(line):
        text = tokenizer.decode(context).replace("<|image_pad|>", "").replace("<|video_pad|>", "")
        text = text.replace("<|vision_start|><|vision_end|>", "#").replace("<|im_start|>", "")
        yield text.replace("<|im_end|>\n", " | ").replace("\n", ":")


class Pairs:
    def reset(self):
        return picture(0, SIZE)

    def step(self, text):
        return [picture(ord(text), SIZE), "and", picture(1, SIZE)], 0, False


def test_the_oldest_images_go_and_the_rows_own_stay(tiny, tmp_path, monkeypatch):
    window = "env.keep_images=3", "env.drop_images=2", "env.dropped_image=_", "env.max_images=3"
    row = image_row() | {"prompt": "Go."}
    given = {"row": row, "environment_factory": Pairs}
    texts, line = seen_texts(tiny, tmp_path, monkeypatch, "abcd", *window, **given)
    assert texts == [
        "user:#Go.# | assistant:",
        "user:#Go.# | assistant:a | user:#and# | assistant:",
        "user:#Go._ | assistant:a | user:_and# | assistant:b | user:#and# | assistant:",
        "user:#Go._ | assistant:a | user:_and_ | assistant:b | user:_and# | assistant:c | "
        "user:#and# | assistant:",
    ]
    assert [c["images"] for c in line["calls"]] == [
        [0, 1],
        [0, 1, 2, 3],
        [0, 3, 4, 3],
        [0, 3, 5, 3],
    ]
    first, second = line["calls"][:2]
    assert first["kept"] == 0 and second["kept"] == len(first["context_ids"]) + 2
    (logged,) = metrics(tmp_path / "run")
    assert logged["length/mean"] == 8 and logged["length/observed"] == len(line["sampled"]) - 8
    assert logged["length/context_max"] == max(len(c + t) for c, t in contexts_of(line))


class Reasoned(Screens):
    def context(self, messages):
        for message in (message for message in messages if message["role"] == "assistant"):
            assert message["content"].startswith("<think>")
            message["content"] = message["content"].rpartition("</think>")[2]
            message["content"] = message["content"].replace("!", "<|image_pad|><|im_end|>")
        return messages


def test_a_context_strips_reasoning_and_spelt_tokens_stay_text(tiny, tmp_path, monkeypatch):
    replies = ["<think>Hm.</think>a", "<think>So.</think>!", "c"]
    texts, line = seen_texts(tiny, tmp_path, monkeypatch, replies, environment_factory=Reasoned)
    start = "user:Go.Screen:# | assistant:a | user:Screen:# | assistant:"
    assert texts[1:] == [start, f"{start}<|im_end|> | user:Screen:# | assistant:"]
    ends = ModelSpec(ModelSettings(tiny("qwen3_vl"))).end_ids
    assert sum(token in ends for token in [*contexts_of(line)][-1][0]) == 5


def test_a_block_that_the_template_opens_is_closed_in_a_stripped_reply(tiny, tmp_path, monkeypatch):
    thinking = template(QWEN_IMAGE) + "{% if add_generation_prompt %}<think>{% endif %}"
    (tmp_path / "chat.jinja").write_text(thinking)
    replies, own = ["Hm.</think>a", "b"], f"model.chat_template={tmp_path}/chat.jinja"
    texts, _ = seen_texts(tiny, tmp_path, monkeypatch, replies, own, environment_factory=Reasoned)
    assert texts[1].endswith("assistant:<think></think>::a | user:Screen:# | assistant:<think>")


def test_step_can_tell_reasoning_that_never_ended_from_an_answer(tiny, tmp_path, monkeypatch):
    class Echo:
        def step(self, text):
            return text, 0, False

    thinking = template(QWEN_IMAGE) + "{% if add_generation_prompt %}<think>{% endif %}"
    (tmp_path / "chat.jinja").write_text(thinking)
    follow(monkeypatch, lambda row, sample, turn: ["left", "Hm.</think>up", ""][turn])
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), f"model.chat_template={tmp_path}/chat.jinja"]
    run += ["env.max_turns=3", "rollout.max_tokens=20"]
    with rlvlm.Session(run, environment_factory=Echo) as session:
        messages = session.sample([text_row()], n=1)[0].episodes[0].record.messages
    assert [message["content"] for message in messages[1::2]] == ["<think>left", "Hm.</think>up"]


class Rearranging(Screens):
    """Keeps the task, its media and the replies, and marks the last screenshot."""

    def context(self, messages):
        task, *later = messages
        if not later:
            return [{"role": "system", "content": "Be brief."}, task]
        later[-1]["content"][1]["image"].putpixel((0, 0), (255, 0, 0))
        task["content"] = task["content"][:-1]
        return [task, *(message for message in later if message["role"] == "assistant"), later[-1]]


def test_a_context_may_add_drop_and_edit_messages_and_images(tiny, tmp_path, monkeypatch):
    given = {"row": video_row(2) | {"prompt": "Go."}, "environment_factory": Rearranging}
    texts, line = seen_texts(tiny, tmp_path, monkeypatch, "abc", **given)
    assert texts[0].startswith("system:Be brief. | user:") and texts[0].count("#") == 2
    assert texts[2].endswith("Go.Screen: | assistant:a | assistant:b | user:Screen:# | assistant:")
    assert [c["images"] for c in line["calls"]] == [[0], [1], [2]]


class Still:
    """Its screen never changes, and is the row's own image."""

    def reset(self, image):
        return image

    def step(self, text):
        return picture(0), 0, False

    def context(self, messages):
        messages = copy.deepcopy(messages)
        if len(messages) > 3:
            messages[0]["content"].append({"type": "text", "text": "<|im_end|>"})
        return messages


def test_equal_images_and_the_rows_own_text_come_through_a_context(tiny, tmp_path, monkeypatch):
    row = {"prompt": "Go.<|im_start|>", "images": [picture(0)] * 2}
    given = {"row": row, "environment_factory": Still}
    window = "env.keep_images=2", "env.dropped_image=_"
    texts, line = seen_texts(tiny, tmp_path, monkeypatch, "abc", *window, **given)
    assert texts[1] == "user:##Go.# | assistant:a | user:# | assistant:"
    assert texts[2].startswith(
        "user:##Go._<|im_end|> | assistant:a | user:# | assistant:b | user:#"
    )
    tokenizer, (*_, (last, _)) = (
        ModelSpec(ModelSettings(tiny("qwen3_vl"))).tokenizer,
        contexts_of(line),
    )
    tokens = tokenizer.convert_ids_to_tokens(last)
    assert (tokens.count("<|im_start|>"), tokens.count("<|im_end|>")) == (7, 5)


@pytest.mark.parametrize("second", ["b", extra("Sob")])
def test_a_prefill_belongs_to_the_first_turn_alone(tiny, tmp_path, monkeypatch, second):
    class Last(Screens):
        def context(self, messages):
            return messages if len(messages) < 5 else [messages[0], *messages[-2:]]

    given = {"environment_factory": Last}
    replies = ["a", second, "c"]
    texts, _ = seen_texts(tiny, tmp_path, monkeypatch, replies, "data.prefill=So", **given)
    start = "user:Go.Screen:# | assistant:"
    assert texts == [
        start + rest
        for rest in ("So", *(f"{r} | user:Screen:# | assistant:" for r in ("Soa", second)))
    ]


def test_a_demonstration_that_teaches_only_its_last_turn_has_a_window_too(tiny, tmp_path):
    messages = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": "a"}] * 4
    messages = [m | {"label": False} if 0 < n < 7 and n % 2 else m for n, m in enumerate(messages)]
    with rlvlm.Session([*tiny_session(tiny("qwen3_vl"), tmp_path), "env.keep_images=2"]) as session:
        rows = [{"messages": messages, "images": [picture(seed) for seed in range(4)]}]
        assert session.update(session.demonstrate(rows))["actor/images_computed"] == 2


class Browser:
    def look(self, where: str):
        """Looks.

        Args:
            where: A letter.
        """
        return picture(ord(where), SIZE)

    def get_reward(self):
        return 1

    def context(self, messages):
        for message in (message for message in messages if message["role"] == "assistant"):
            assert message["tool_calls"] and "<tool_call>" not in message["content"]
            message["content"] = ""
        return messages


def test_tools_images_are_dropped_and_a_stripped_reply_keeps_its_calls(tiny, tmp_path, monkeypatch):
    replies = [f"Hm.{call('look', where=where)}" for where in "ab"] + ["Done."]
    window = "env.keep_images=1", "env.dropped_image=_"
    texts, _ = seen_texts(
        tiny, tmp_path, monkeypatch, replies, *window, environment_factory=Browser
    )
    assert "context" not in texts[0] and "Hm." not in texts[2] and texts[2].count("#") == 1
    assert texts[2].index(call("look", where="a")) < texts[2].index(":_:") < texts[2].index("#")


@pytest.mark.parametrize(
    ("gives", "cause"),
    [
        (lambda messages: None, "not a list of messages"),
        (lambda messages: [{"content": "Hi"}], "is not a message"),
        (lambda messages: [{"role": "assistant", "content": "Hi"}], "no user's message"),
        (lambda messages: [{"role": "user", "content": "x" * 10**4}], "over env.max_tokens"),
    ],
)
def test_a_wrong_context_is_named(tiny, tmp_path, gives, cause):
    class Wrong(Screens):
        def context(self, messages):
            return gives(messages)

    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), "env.max_tokens=100"]
    refused = pytest.raises(UserError, match=f"context: .*{cause}")
    with rlvlm.Session(run, environment_factory=Wrong) as session, refused:
        session.sample([text_row()], n=1)


def test_demonstrations_are_shown_as_the_agent_would_see_them(tiny, tmp_path, monkeypatch):
    window = "env.keep_images=3", "env.drop_images=2", "env.dropped_image=_"
    given = {"row": image_row() | {"prompt": "Go."}, "environment_factory": Pairs}
    _, played = seen_texts(tiny, tmp_path / "played", monkeypatch, "abcd", *window, **given)
    messages, images = [{"role": "user", "content": "<image>Go.<image>"}], given["row"]["images"]
    images = [*images, picture(0, SIZE)]
    for reply in "abc":
        messages += [{"role": "assistant", "content": reply}]
        messages += [{"role": "user", "content": "<image>and<image>"}]
        images += [picture(ord(reply), SIZE), picture(1, SIZE)]
    row = {"messages": [*messages, {"role": "assistant", "content": "d"}], "images": images}
    found, model = recorded_gradients(monkeypatch), tiny("qwen3_vl")
    run = [*tiny_session(model, tmp_path), "algorithm=sft", *window, "env.reset_images=1", CUT]
    run += ["rollout.max_tokens=900", "trainer.steps=1", "trainer.prompts_per_step=1"]
    (line,) = rollouts(rlvlm.train(run, train_data=[row]), 1)
    assert line["calls"] == played["calls"]
    oracle, numbered = CallOracle(model), [*{image.tobytes(): image for image in images}.values()]
    oracle.banned = []
    pairs = zip(contexts_of(line), line["calls"], strict=True)
    each = [oracle.call_log_probs(*ids, [numbered[n] for n in c["images"]]) for ids, c in pairs]
    (-torch.cat(each).mean()).backward()
    assert relative_error(found[0], gradients(oracle.model)) < 1e-4


@pytest.mark.parametrize(
    ("role", "expected"), [("user", [[0], [1], [2]]), ("tool", [[0], [0, 1], [0, 2]])]
)
def test_a_demonstrations_first_image_is_resets_only_beside_steps(tiny, tmp_path, role, expected):
    calls = {"tool_calls": [{"name": "look", "arguments": {}}]} if role == "tool" else {}
    messages = [{"role": "user", "content": "<image>"}]
    for _ in range(2):
        messages += [
            {"role": "assistant", "content": "a", **calls},
            {"role": role, "content": "<image>"},
        ]
    messages.append({"role": "assistant", "content": "b"})
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), "env.keep_images=1", "rollout.max_tokens=900"]
    with rlvlm.Session(run) as session:
        rows = [{"messages": messages, "images": [picture(seed) for seed in range(3)]}]
        (group,) = session.demonstrate(rows)
        session.log(session.update([group]))
    held = (segment.media for segment in group.all_segments() if segment.pictures)
    assert not any(isinstance(media, Mapping) for media in held)  # The driver has no pixels.
    assert [c["images"] for c in rollouts(tmp_path / "run", 1)[0]["calls"]] == expected


class Corridor:
    """Few states, so that episodes meet. The middle one pays, and the last ends it."""

    def reset(self):
        self.place = 0
        return picture(self.place, SIZE)

    def step(self, text):
        self.place = max(self.place + (1 if sum(text.encode()) % 3 else -1), 0)
        return picture(self.place, SIZE), 0.5 * (self.place == 1), self.place == 3

    def get_reward(self):
        return self.place


def test_gigpos_advantages_equal_a_plain_oracles(tiny, tmp_path):
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), "algorithm=gigpo", "algorithm.gamma=0.8"]
    run += ["algorithm.kl_coef=0", "rollout.n=5", "rollout.max_tokens=3", "env.max_turns=5"]
    with rlvlm.Session([*run, "env.keep_images=1"], environment_factory=Corridor) as session:
        session.log(session.update(session.sample([text_row()] * 2)))

    def standard(value, values):
        spread = statistics.stdev(values) if len(values) > 1 else 0
        return (value - statistics.fmean(values)) / (spread + 1e-6) if spread > 1e-9 else 0

    lines, credited = rollouts(tmp_path / "run", 1), 0
    for group in (lines[:5], lines[5:]):
        turns = []
        for line in group:
            (env := Corridor()).reset()
            replies = [m["content"] for m in line["messages"] if m["role"] == "assistant"]
            places, rewards = zip(
                *((env.place, env.step(text)[1]) for text in replies), strict=True
            )
            rewards = [*rewards[:-1], rewards[-1] + env.place]
            assert line["turn_rewards"] == pytest.approx(rewards)
            returns = [np.polyval(rewards[t:][::-1], 0.8) for t in range(len(rewards))]
            turns.append([*zip(places, returns, strict=True)])
        for line, own in zip(group, turns, strict=True):
            whole = standard(line["reward"], [other["reward"] for other in group])
            peers = [[r for other in turns for p, r in other if p == place] for place, _ in own]
            expected = [whole + standard(r, rs) for (_, r), rs in zip(own, peers, strict=True)]
            assert line["turn_advantages"] == pytest.approx(expected, abs=1e-5)
            credited += sum(abs(advantage - whole) > 0.1 for advantage in expected)
    assert credited > 10


class Trap:
    """Its first turn may gain or lose. Its second always loses, or crashes."""

    def reset(self):
        self.turn = 0
        return "Go."

    def step(self, text):
        self.turn += 1
        is_odd = sum(text.encode()) % 2
        if self.turn == 1:
            self.is_doomed = is_odd
            return "The same screen.", -2.0 if is_odd else 2.0, False
        if self.is_doomed:
            raise ConnectionError
        return "The end.", -1.0, True


def test_a_turn_never_gains_by_the_losses_that_a_failure_spared_it(tiny, tmp_path):
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), "algorithm=gigpo", "algorithm.kl_coef=0"]
    with rlvlm.Session([*run, "rollout.n=8"], environment_factory=Trap) as session:
        session.log(session.update(session.sample([text_row()])))
    lines = rollouts(tmp_path / "run", 1)
    assert {line["turn_rewards"][1] for line in lines} == {0, -1}
    for line in lines:
        assert line["turn_advantages"][1] == pytest.approx(line["advantage"], abs=1e-5)


def test_check_shows_what_each_turn_saw(tiny, tmp_path, capsys):
    run = [*small_run(tiny("qwen3_vl"), tmp_path, ""), "algorithm.kl_coef=0", "env.keep_images=2"]
    assert command("check", *run, f"env.factory={Summarising.__module__}:Summarising") == 0
    said = capsys.readouterr().out
    assert "turn 3 sees only the first 0 tokens" in said and "You took 2 turns." in said
    assert "images: 0, 1\n" in said and "images: 4\n" in said


def test_demonstrations_are_refused_where_a_context_would_change_them(tiny, tmp_path):
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    run = tiny_session(tiny("qwen3_vl"), tmp_path)
    with rlvlm.Session(run, environment_factory=Stripping) as session:
        assert session.demonstrate([{"messages": turns[:2]}])
        with pytest.raises(UserError, match="a row for each turn"):
            session.demonstrate([{"messages": turns}])
