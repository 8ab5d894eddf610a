"""Distillation, against a teacher and a student in plain transformers."""

import math
import shutil

import pytest
import torch
import transformers as tf
from huggingface_hub import constants

import rlvlm
from rlvlm.errors import UserError
from tests.conftest import extra
from tests.episodes import EpisodeOracle, follow
from tests.folders import edit_json, edit_weights, with_ends
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row, mixed_rows, picture
from tests.runs import command, metrics, recorded_gradients, rollouts, small_run, stop_before

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
ROWS = mixed_rows("image video")
ENDS = ["<|endoftext|>", "<|im_end|>"]


@pytest.fixture(scope="module")
def teacher(tiny, tmp_path_factory):
    """Deeper than the student, with more rows in its head, and it sees every image larger."""
    config, folder = tf.AutoConfig.from_pretrained(tiny("qwen3_vl")), tmp_path_factory.mktemp("big")
    config.text_config.num_hidden_layers, config.text_config.vocab_size = 3, 384
    torch.manual_seed(1)
    model = tf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.06)
    model.generation_config = tf.GenerationConfig.from_pretrained(tiny("qwen3_vl"))
    model.save_pretrained(folder)
    processor = tf.AutoProcessor.from_pretrained(tiny("qwen3_vl"))
    processor.image_processor.size = {"shortest_edge": 80 * 80, "longest_edge": 128 * 128}
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(tiny, tmp_path, teacher):
    own = ["algorithm=distill", f"teacher.path={teacher}", "trainer.steps=1", "data.shuffle=false"]
    return (
        small_run(tiny("qwen3_vl"), tmp_path, "image video") + own + ["trainer.prompts_per_step=4"]
    )


def expected_from(student, ours, theirs, advantages=0, coefficient=1):
    """The gradient of the mean over tokens of −advantage × log-prob."""
    (-(advantages + coefficient * (theirs - ours)).detach() * ours).mean().backward()
    return gradients(student.model), (ours - theirs).mean().item()


@pytest.mark.parametrize("rewarded", [False, True])
def test_the_gradient_equals_an_oracles(tiny, teacher, run, monkeypatch, rewarded):
    found, student, master = (
        recorded_gradients(monkeypatch),
        Oracle(tiny("qwen3_vl")),
        Oracle(teacher),
    )
    own = (
        ["algorithm.advantage=centered", "algorithm.distill_coef=0.5"]
        if rewarded
        else ["rollout.n=1"]
    )
    folder = rlvlm.train([*run, *own, "rollout.temperature=0.8"])
    lines = rollouts(folder, 1)
    pairs = [(ROWS[line["row"]], torch.tensor(line["completion_ids"])) for line in lines]
    ours, theirs = (
        torch.cat([o.log_probs(*pair, 0.8) for pair in pairs]) for o in (student, master)
    )
    assert student.encode(ROWS[1])["input_ids"].shape != master.encode(ROWS[1])["input_ids"].shape
    rewards = torch.tensor([line["reward"] for line in lines]).view(len(ROWS), -1)
    centered = (rewards - rewards.mean(1, True)).flatten()
    advantages = centered.repeat_interleave(torch.tensor([len(ids) for _, ids in pairs]))
    expected, kl = expected_from(student, ours, theirs, advantages, 0.5 if rewarded else 1)
    print(f"gradients {(error := relative_error(found[0], expected)):.1e}")
    assert error < 1e-4 and metrics(folder)[0]["distill/kl"] == pytest.approx(kl, rel=1e-4)


@pytest.mark.parametrize("sampling", [[], ["rollout.top_p=0.7", "reward.functions=[]"]])
def test_a_teacher_equal_to_the_student_gives_no_gradient(tiny, run, sampling):
    (line,) = metrics(rlvlm.train([*run, f"teacher.path={tiny('qwen3_vl')}", *sampling]))
    print(f"gradient norm {line['grad_norm']:.1e}")
    assert abs(line["distill/kl"]) < 1e-6 and line["grad_norm"] < 1e-5


def test_the_teachers_processor_takes_its_own_options(tiny, run):
    own = [f"teacher.path={tiny('qwen3_vl')}", "teacher.processor.max_pixels=512"]
    assert metrics(rlvlm.train([*run, *own]))[0]["grad_norm"] > 0.01


class Shows:
    """Each episode has another opening, and then an image of its own."""

    def reset(self):
        import random

        self.turn = 0
        return f" Mind {random.randrange(10**6)}."

    def step(self, text):
        self.turn += 1
        return [picture(3, (64, 32)), "Closer."], None, self.turn == 2


def test_the_teacher_sees_each_episodes_own_prompt_and_observations(
    tiny, teacher, run, monkeypatch
):
    follow(monkeypatch, lambda row, sample, turn: "Look" + "!" * (sample + turn))
    found, row = recorded_gradients(monkeypatch), image_row()
    own = ["rollout.max_tokens=20", "trainer.prompts_per_step=1", "reward.functions=[]"]
    lines = rollouts(rlvlm.train([*run, *own], train_data=[row], environment_factory=Shows), 1)
    cases = []
    for sample, line in enumerate(lines):
        script = ["Look" + "!" * sample, [picture(3, (64, 32)), "Closer."], "Look!" + "!" * sample]
        cases.append((row | {"prompt": row["prompt"] + line["env"]["opening"][0]["text"]}, script))
    student, master = EpisodeOracle(tiny("qwen3_vl")), EpisodeOracle(teacher)
    ours, theirs = (
        torch.cat([o.turn_log_probs(*case) for case in cases]) for o in (student, master)
    )
    assert relative_error(found[0], expected_from(student, ours, theirs)[0]) < 1e-4


def ending_in(token, tiny, folder):
    """A model that ends a turn with `token` half the time, and never with the other end."""
    folder = with_ends(tiny("qwen3"), folder, token, token)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)

    def change(weights):
        weights["model.embed_tokens.weight"][:, 0] = 100  # The head gets about (8, 0, 0, ...).
        weights["model.norm.weight"][:] = 1
        weights["lm_head.weight"][:] = 0
        weights["lm_head.weight"][tokenizer.convert_tokens_to_ids(ENDS), 0] = -3
        weights["lm_head.weight"][tokenizer.convert_tokens_to_ids(token), 0] = math.log(257) / 8
        return weights

    edit_weights(folder, change)
    return folder


@pytest.mark.parametrize("files", ["their own", "equal", extra("no template")])
def test_a_base_student_is_not_punished_for_its_own_end_token(tiny, tmp_path, files):
    student = ending_in(ENDS[0], tiny, tmp_path / "base")
    tuned = ending_in(ENDS[1], tiny, tmp_path / "instruct")
    if files == "no template":  # Then it doesn't stop at the teacher's end at all.
        (student / "chat_template.jinja").unlink()
    if files == "equal":  # As two runs from one base model leave them, of which one was supervised.
        ends = tf.AutoTokenizer.from_pretrained(student).convert_tokens_to_ids(ENDS)
        for model in (student, tuned):
            edit_json(model / "generation_config.json", eos_token_id=ends)
            edit_json(model / "tokenizer_config.json", eos_token=ENDS[0])
    own = ["algorithm=distill", f"teacher.path={tuned}"]
    folder = rlvlm.train([*small_run(student, tmp_path, ""), *own, "trainer.steps=1"])
    end = tf.AutoTokenizer.from_pretrained(student).eos_token_id
    assert sum(line["completion_ids"][-1] == end for line in rollouts(folder, 1)) > 4
    assert abs(metrics(folder)[0]["distill/kl"]) < 1e-3  # But for that token, the two are equal.


@pytest.mark.extra
def test_the_end_of_a_call_is_scored_as_itself(tiny, tmp_path):
    """As in GLM, whose template ends a call with a token of its own."""
    student = with_ends(tiny("qwen3"), tmp_path / "glm", ENDS[1], ENDS[1])
    chat = student / "chat_template.jinja"
    chat.write_text(f"{chat.read_text()}{{% if tools %}}{ENDS[0]}{{% endif %}}")
    caller = ending_in(ENDS[0], tiny, tmp_path / "caller")
    teacher = shutil.copytree(student, tmp_path / "teacher")
    shutil.copy(caller / "model.safetensors", student)
    shutil.copy(ending_in(ENDS[1], tiny, tmp_path / "answerer") / "model.safetensors", teacher)
    ends = tf.AutoTokenizer.from_pretrained(student).convert_tokens_to_ids(ENDS)
    for model in (student, teacher):
        edit_json(model / "generation_config.json", eos_token_id=ends)
    own = ["algorithm=distill", f"teacher.path={teacher}", "trainer.steps=1"]
    assert metrics(rlvlm.train([*small_run(student, tmp_path, ""), *own]))[0]["distill/kl"] > 1


@pytest.mark.extra
def test_a_teacher_reads_its_own_end_after_each_turn(tiny, tmp_path, monkeypatch):
    student = with_ends(tiny("qwen3_vl"), tmp_path / "base", ENDS[0], ENDS[0])
    chat = student / "chat_template.jinja"
    chat.write_text(chat.read_text().replace(ENDS[1], ENDS[0]))
    teacher = with_ends(tiny("qwen3_vl"), tmp_path / "instruct", ENDS[1], ENDS[1])
    ends = tf.AutoTokenizer.from_pretrained(student).convert_tokens_to_ids(ENDS)
    follow(monkeypatch, lambda row, sample, turn: f"Look{ENDS[0]}")
    run = small_run(student, tmp_path) + ["algorithm=distill", f"teacher.path={teacher}"]
    run += ["trainer.steps=1", "trainer.prompts_per_step=1", "rollout.n=1", "reward.functions=[]"]
    folder = rlvlm.train(run, train_data=[{"prompt": "Go."}], environment_factory=Answers)

    def sampled_log_probs(path, end, counted):
        oracle, total = Oracle(path), 0
        text = f"<|im_start|>user\nGo.{end}\n<|im_start|>assistant\n"
        for _ in range(2):
            text += f"Look{end}"
            ids = oracle.processor.tokenizer(text, return_tensors="pt")["input_ids"]
            logits = oracle.model(ids).logits[0, -6:-1].detach()
            logits[:, oracle.banned] = -torch.inf
            log_probs = logits.log_softmax(-1)
            total += log_probs[range(4), ids[0, -5:-1]].sum() + log_probs[4, counted].logsumexp(0)
            text += f"\n<|im_start|>user\nMore.{end}\n<|im_start|>assistant\n"
        return float(total)

    kl = sampled_log_probs(student, ENDS[0], ends[:1]) - sampled_log_probs(teacher, ENDS[1], ends)
    assert metrics(folder)[0]["distill/kl"] == pytest.approx(kl / 10, abs=1e-4)


class Answers:
    def reset(self):
        self.turn = 0

    def step(self, text):
        self.turn += 1
        return "More.", None, self.turn == 2


def test_another_tokenizer_is_refused_by_name(tiny, run, capsys):
    assert command("train", *run, f"teacher.path={tiny('llama')}") == 2
    said = capsys.readouterr().err
    assert (
        f"teacher.path={tiny('llama')} has another tokenizer" in said and tiny("qwen3_vl") in said
    )


def test_rows_that_the_teacher_cannot_take_are_named(tiny, run, tmp_path):
    tf.AutoModelForCausalLM.from_pretrained(tiny("qwen3")).save_pretrained(tmp_path / "blind")
    tf.AutoTokenizer.from_pretrained(tiny("qwen3_vl")).save_pretrained(tmp_path / "blind")
    with pytest.raises(
        UserError, match="row 1 .* for the teacher, it has image input, which teacher.path"
    ):
        rlvlm.train([*run, f"teacher.path={tmp_path}/blind"])


def test_check_and_evaluate_run_with_a_teacher(run, tmp_path, capsys):
    assert max(rlvlm.check(run)["mismatch"].values()) < 1e-4
    assert "teacher: 1 × fsdp" in capsys.readouterr().out
    gone = ["teacher.path=./gone", f"data.val={tmp_path}/rows.jsonl"]
    assert rlvlm.evaluate([*run, *gone])["overall"]["prompts"] == len(ROWS)


def test_a_hub_teacher_stays_at_its_commit_unless_another_is_named(
    tiny, teacher, run, tmp_path, monkeypatch
):
    """The Hub is offline in the tests, so its cache says what `main` is."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, same, larger = tmp_path / "hub/models--org--name", "a" * 40, "b" * 40
    for commit, folder in ((same, tiny("qwen3_vl")), (larger, teacher)):
        shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(same)
    run += ["teacher.path=org/name", "trainer.steps=3", "trainer.save_every=1", "actor.lr=0"]
    stop_before(2, run)
    (repository / "refs/main").write_text(larger)
    stop_before(3, run)
    lines = metrics(rlvlm.train([*run, "teacher.revision=main"]))
    assert [line["grad_norm"] > 0.01 for line in lines] == [False, False, True]
