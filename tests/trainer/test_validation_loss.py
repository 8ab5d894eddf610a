"""`val/loss`, and the names that `trainer.best` may have."""

import json

import pytest
import torch

import rlvlm
from rlvlm.errors import UserError
from tests.oracle import Oracle
from tests.rows import mixed_rows, text_row
from tests.runs import metrics, small_run, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]


@torch.no_grad()
def plain_loss(model, rows):
    """transformers' own, from its labels."""
    oracle, total, tokens = Oracle(model), 0, 0
    for row in rows:
        media = row.get("images", []), row.get("videos", [])
        inputs = oracle.process(f"{oracle.text(row)}{row['answer']}<|im_end|>", *media)
        labels = inputs["input_ids"].clone()
        labels[:, : oracle.encode(row)["input_ids"].shape[1]] = -100
        count = int((labels >= 0).sum())
        total, tokens = total + count * oracle.model(**inputs, labels=labels).loss, tokens + count
    return float(total / tokens)


def test_it_equals_transformers_and_needs_no_rollout(tiny, tmp_path, capsys):
    rows = [row | {"answer": "Yes. " * n + "7"} for n, row in enumerate(mixed_rows("image video"))]
    rows += [text_row() | {"answer": str(number)} for number in range(14)]  # Two batches.
    run = [*small_run(model := tiny("qwen3_vl"), tmp_path), "algorithm=sft", "reward.functions=[]"]
    folder = rlvlm.train([*run, "trainer.best=val/loss", "rollout.max_tokens=32"], val_data=rows)
    said = capsys.readouterr().out
    assert "actor: 1 × fsdp" in said and "rollout:" not in said
    first, _, last = metrics(folder)
    for line, weights in ((first, model), (last, folder / "model")):
        error = abs(line["val/loss"] / plain_loss(weights, rows) - 1)
        print(f"val/loss differs by {error:.1e}")
        assert error < 1e-4
    assert [name for name in first if name.startswith("val/")] == ["val/loss"]
    assert last["val/loss"] < first["val/loss"]
    assert json.loads((folder / "best/best.json").read_text())["step"] == 2, "The lowest is best."


def test_with_a_reward_it_also_samples_and_names_rows_that_it_cannot_learn(tiny, tmp_path, capsys):
    rows = [text_row(), text_row() | {"answer": ["7", "seven"]}]
    run = [*text_run(tiny, tmp_path), "algorithm=sft", "trainer.steps=1"]
    first, _ = metrics(rlvlm.train(run, val_data=rows))
    assert first["val/loss"] == pytest.approx(plain_loss(tiny("llama"), rows[:1]), 1e-4)
    assert "val/reward" in first
    assert capsys.readouterr().out.count("val/loss leaves out 1 rows of data.val") == 1


@pytest.mark.parametrize(
    ("overrides", "known"),
    [
        ("trainer.best=val/loss", "val/reward/checksum"),
        ("trainer.best=val/reward/cheksum", "val/reward/checksum"),
        ("trainer.best=reward/mean", "val/length"),
        ("trainer.best=val/reward algorithm=sft reward.functions=[]", "They are val/loss."),
    ],
)
def test_a_wrong_best_is_refused_before_the_workers_start(tiny, tmp_path, capsys, overrides, known):
    with pytest.raises(UserError, match=f"is not a validation metric.*{known}"):
        rlvlm.train([*text_run(tiny, tmp_path), *overrides.split()], val_data=[text_row()])
    assert "Workers on" not in capsys.readouterr().out
