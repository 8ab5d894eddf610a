"""A teacher on real ranks."""

import pytest

import rlvlm
from tests.runs import metrics, small_run

pytestmark = pytest.mark.slow


def test_two_ranks_of_a_teacher_give_what_one_does(tiny, tmp_path, pooled, capsys):
    run = small_run(tiny("qwen3_vl"), tmp_path) + ["algorithm=distill", "trainer.steps=1"]
    run += [f"teacher.path={tiny('qwen2_5_vl')}"]
    (one,), (two,) = (
        metrics(rlvlm.train([*run, f"teacher.workers={n}", f"trainer.output_dir={tmp_path}/{n}"]))
        for n in (1, 2)
    )
    assert "teacher: 2 × fsdp" in capsys.readouterr().out and one["grad_norm"] > 0.01
    for name in ("distill/kl", "grad_norm"):
        assert two[name] == pytest.approx(one[name], rel=1e-5)
