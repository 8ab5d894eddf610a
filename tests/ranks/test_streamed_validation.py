"""Validation's stream through real vLLM, with media in Ray's object store."""

import pytest

from rlvlm.trainer.playing.player import Player
from rlvlm.workers.rollout.client import ENGINES
from tests.rows import mixed_rows, read_jsonl, write_jsonl
from tests.runs import batch_by_batch, command, small_run

pytestmark = [pytest.mark.slow, pytest.mark.extra, pytest.mark.usefixtures("pooled")]


def test_vllm_gives_the_completions_of_one_batch_at_a_time(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", "tests.vllm_engine:in_turn")
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "rollout=vllm", "rollout.val.n=2"]
    rows = write_jsonl(tmp_path / "val.jsonl", mixed_rows("image") * 14)
    run += [f"data.val={rows}", "rollout.val.temperature=1"]
    found = []
    for way in (Player.play_stream, batch_by_batch):
        monkeypatch.setattr(Player, "play_stream", way)
        assert command("eval", *run, f"trainer.output_dir={tmp_path}/{len(found)}") == 0
        found.append(read_jsonl(tmp_path / f"{len(found)}/eval/completions.jsonl"))
    assert found[0] == found[1] and len(found[0]) == 84
