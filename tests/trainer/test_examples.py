"""Each example of a research idea, against its paper's formula on plain transformers."""

import runpy
import shutil
import sys

import pytest
import torch

import rlvlm
from tests.conftest import ROOT
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import mixed_rows, picture, write_jsonl
from tests.runs import comparable, metrics, recorded_gradients, rollouts, small_run, text_run
from tests.sessions import tiny_session

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
EXAMPLES = ROOT / "examples"
ROWS = mixed_rows("image")


def test_each_example_is_short_and_uses_only_public_names():
    for path in EXAMPLES.glob("*.py"):
        text = path.read_text()
        assert len(text.splitlines()) < 80 and "from rlvlm" not in text, path.name


@pytest.fixture
def one_step(tiny, tmp_path):
    run = small_run(tiny("qwen3_vl"), tmp_path)
    return [*run, "trainer.steps=1", "algorithm.kl_coef=0", "trainer.save_every=0"]


@pytest.fixture
def found(monkeypatch):
    return recorded_gradients(monkeypatch)


def assert_gradient(found, oracle, loss):
    oracle.model.zero_grad()
    loss.backward()
    expected = gradients(oracle.model)
    error = relative_error({name: found[name] for name in expected}, expected)
    print(f"The gradients differ by {error:.1e}")
    assert error < 1e-4


def by_group(lines, value):
    return torch.tensor([*map(value, lines)], dtype=torch.float64).view(-1, 3)


def grpo_advantages(lines):
    rewards = by_group(lines, lambda line: line["reward"])
    return ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()


def test_high_entropy_tokens(tiny, one_step, found):
    run = [*one_step, f"algorithm.loss={EXAMPLES}/high_entropy_tokens.py:loss"]
    lines = rollouts(rlvlm.train([*run, "rollout.max_tokens=12"]), 1)
    oracle, terms, kept = Oracle(tiny("qwen3_vl")), [], 0
    for line, advantage in zip(lines, grpo_advantages(lines), strict=True):
        ids = torch.tensor(line["completion_ids"])
        distribution = oracle.distribution(ROWS[line["row"]], ids)
        entropy = torch.distributions.Categorical(logits=distribution).entropy()
        is_top = entropy >= entropy.quantile(0.8)
        terms.append(-advantage * distribution[torch.arange(len(ids)), ids] * is_top)
        kept += int(is_top.sum())
    assert 0.15 < kept / len(torch.cat(terms)) < 0.35
    assert_gradient(found[0], oracle, torch.cat(terms).mean())


def test_gdpo(tiny, one_step, found):
    def wide(completions: list[str], completion_ids, **columns):
        return [sum(ids) % 100 for ids in completion_ids]

    def narrow(completions: list[str], completion_ids, image_sizes, **columns):
        """It doesn't apply to a row without an image."""
        return [ids[0] % 5 / 50 if image_sizes[0] else None for ids in completion_ids]

    run = [*one_step, f"algorithm.advantage={EXAMPLES}/gdpo.py:advantage"]
    run += ["reward.weights=[1,2,0]"]
    lines = rollouts(rlvlm.train(run, rewards=[wide, narrow, wide]), 1)
    total = 0
    for name, weight in (("wide", 1), ("narrow", 2)):
        part = by_group(lines, lambda line, name=name: line["reward_parts"][name] or 0)
        total += weight * (part - part.mean(1, True)) / (part.std(1, keepdim=True) + 1e-4)
    advantages = ((total - total.mean()) / (total.std() + 1e-4)).flatten()
    assert not torch.allclose(advantages, grpo_advantages(lines), atol=0.2)
    oracle = Oracle(tiny("qwen3_vl"))
    terms = [
        -advantage * oracle.log_probs(ROWS[line["row"]], torch.tensor(line["completion_ids"]))
        for line, advantage in zip(lines, advantages, strict=True)
    ]
    assert_gradient(found[0], oracle, torch.cat(terms).mean())


def test_papo(tiny, one_step, found):
    example = runpy.run_path(str(EXAMPLES / "papo.py"))
    example["train"].__globals__["KL_WEIGHT"] = weight = 50  # So that a wrong bonus would show.
    with rlvlm.Session([*one_step, "data.shuffle=false"]) as session:
        session.run(example["train"])
    oracle, lines, terms, bonus = Oracle(tiny("qwen3_vl")), rollouts(session.folder, 1), [], []
    for line, advantage in zip(lines, grpo_advantages(lines), strict=True):
        row, ids = ROWS[line["row"]], torch.tensor(line["completion_ids"])
        images = [example["masked"](image, f"0 {line['row']}") for image in row.get("images", [])]
        seen = oracle.log_probs(row, ids)
        ratio = (oracle.log_probs(row | {"images": images}, ids).detach() - seen).exp()
        terms.append(-advantage * seen)
        bonus.append(ratio - ratio.log() - 1)
    kl = torch.cat(bonus).mean()
    assert metrics(session.folder)[0]["papo/kl"] == pytest.approx(kl.item(), 1e-3) and kl > 0
    assert_gradient(found[0], oracle, torch.cat(terms).mean() - weight * kl)


@pytest.mark.extra
def test_dpo_equals_trls_trainer(tiny, tmp_path, found):
    import datasets
    import transformers as tf
    import trl

    answers = [("A cat.", "Two dogs, asleep."), ("It is blue and green.", "No.")]
    pairs = [
        {"prompt": "What is this?", "images": [picture(n)], "chosen": chosen, "rejected": rejected}
        for n, (chosen, rejected) in enumerate(answers)
    ]
    step = runpy.run_path(str(EXAMPLES / "dpo.py"))["dpo_step"]
    run = [*tiny_session(model := tiny("qwen3_vl"), tmp_path), "algorithm=sft"]
    for _ in range(2):  # The second resumes, with a policy that differs from the reference.
        with rlvlm.Session([*run, "rollout.max_tokens=64"]) as session:
            session.log(line := step(session, pairs))
    assert line["actor/images_computed"] == len(pairs)

    def as_turns(pair):
        turns = {s: [{"role": "assistant", "content": pair[s]}] for s in ("chosen", "rejected")}
        return pair | turns | {"prompt": [{"role": "user", "content": pair["prompt"]}]}

    processor = tf.AutoProcessor.from_pretrained(model)
    # rlvlm learns a turn up to its end token, and TRL also the line break after it.
    processor.chat_template = processor.chat_template.replace(
        "<|im_end|>\n", "<|im_end|>{{ '' if m.role == 'assistant' else '\\n' }}"
    )
    oracle = Oracle(session.folder / "finished/step_000001/model")
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        oracle.model,
        Oracle(model).model,
        trl.DPOConfig(str(tmp_path / "trl"), beta=0.1, max_length=None, **options),
        train_dataset=datasets.Dataset.from_list([*map(as_turns, pairs)]),
        processing_class=processor,
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator([*trainer.train_dataset]))
    assert float(line["loss"]) == pytest.approx(loss.item(), 1e-4) and loss < 0.68
    assert_gradient(found[-1], oracle, loss)


LEVELS = """
def graded(completions: list[str], completion_ids, level, **columns):
    return [0.9 - 0.05 * level[0] - sum(ids) % 7 / 70 for ids in completion_ids]
"""


def curriculum_run(tiny, folder):
    files = [
        write_jsonl(
            folder / f"level{level}.jsonl",
            [{"prompt": f"Task {n} of level {level}.", "level": level} for n in range(5)],
        )
        for level in range(3)
    ]
    (folder / "levels.py").write_text(LEVELS)
    return [
        *text_run(tiny, folder),
        f"data.train=[{','.join(map(str, files))}]",
        "data.weights=[1,0,0]",
        f"reward.functions=[{folder}/levels.py:graded]",
        f"trainer.callbacks=[{EXAMPLES}/curriculum.py:move_up]",
        "trainer.steps=6",
        "trainer.save_every=1",
    ]


@pytest.mark.extra
def test_a_curriculum_moves_up_and_resumes_where_it_was(tiny, tmp_path, found):
    run = [*curriculum_run(tiny, tmp_path), "trainer.keep_checkpoints=null"]
    lines = metrics(unbroken := rlvlm.train(run))
    assert [line["level"] for line in lines] == [0, 0, 1, 1, 2, 2]
    prompts = [[line[f"source/level{n}/prompts"] for n in range(3)] for line in lines]
    assert prompts == [[3, 0, 0], [3, 0, 0], [1, 2, 0], [0, 3, 0], [1, 0, 2], [0, 1, 2]]
    oracle, first = Oracle(tiny("llama")), rollouts(unbroken, 1)
    terms = [
        -advantage
        * oracle.log_probs(
            {"prompt": f"Task {line['row']} of level 0."}, torch.tensor(line["completion_ids"])
        )
        for line, advantage in zip(first, grpo_advantages(first), strict=True)
    ]
    assert_gradient(found[0], oracle, torch.cat(terms).mean())
    # What a kill leaves: the records of later steps, and no later checkpoint.
    for step in (2, 3):  # Just as the weights change, and halfway through a level.
        killed = shutil.copytree(unbroken, tmp_path / f"killed{step}")
        later = (killed / f"checkpoints/step_{n:06d}" for n in range(step + 1, 7))
        for folder in (killed / "model", *later):
            shutil.rmtree(folder)
        rlvlm.train([*run, f"trainer.output_dir={killed}"])
        assert comparable(metrics(killed)) == comparable(lines)


@pytest.mark.extra
@pytest.mark.parametrize("name", ["papo", "dpo"])
def test_the_scripts_run_as_they_are(tiny, tmp_path, monkeypatch, name):
    run = [*small_run(tiny("idefics3"), tmp_path), "data.val=null", "rollout.max_tokens=32"]
    run += [f"model.processor.{key}.longest_edge=16" for key in ("size", "max_image_size")]
    monkeypatch.setattr(sys, "argv", [name, *run, "model.processor.image_seq_len=1"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert [line["grad_norm"] > 0 for line in metrics(tmp_path / "run")] == [True, True]
