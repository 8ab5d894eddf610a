"""Several sources in one run: their shares, their own settings, and rows that are solved."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlvlm
from rlvlm.errors import UserError
from rlvlm.trainer.sources.mixture import next_entry
from tests.conftest import extra
from tests.rows import image_row, read_jsonl, write_jsonl
from tests.runs import command, comparable, metrics, rollouts, small_run, stop_before, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]

SOLVER = """
def accuracy(completions: list[str], answer, step):
    return [1, float(answer[0] == "easy" or (answer[0] == "luck" and step[0] in (2, 3)))]
"""
VARIES = """
def varies(completions: list[str], answer):
    return [0, int(answer[0])]
"""


def rows(name, count, **columns):
    return [{"prompt": f"{name} {index}", "answer": "hard"} | columns for index in range(count)]


@pytest.fixture
def run(tiny, tmp_path):
    write_jsonl(tmp_path / "few.jsonl", [*rows("few", 5), {"prompt": ""}])
    write_jsonl(tmp_path / "many.jsonl", rows("many", 40))
    own = [f"data.train=[{tmp_path}/few.jsonl,{tmp_path}/many.jsonl]", "data.weights=[3,1]"]
    own += ["data.on_bad_row=skip", "rollout.n=2", "rollout.max_tokens=2"]
    return text_run(tiny, tmp_path) + own


def drawn(folder):
    steps = [line["step"] for line in metrics(folder) if line["step"]]
    return [[line["row"] for line in rollouts(folder, step)[::2]] for step in steps]


@given(st.lists(st.floats(0.01, 10), min_size=2, max_size=6))
def test_no_entry_is_ever_a_whole_prompt_ahead_of_its_share(weights):
    shares, counts = [weight / sum(weights) for weight in weights], [0] * len(weights)
    for total in range(1, 200):
        counts[next_entry(shares, counts)] += 1
        gaps = [count - share * total for count, share in zip(counts, shares, strict=True)]
        assert max(gaps) < 1 and min(gaps) > (-0.51 if len(weights) == 2 else -2)


@pytest.mark.parametrize("ahead", [0, extra(1)])
def test_weights_give_their_share_of_every_step_and_resume_exactly(run, tmp_path, ahead):
    run += ["trainer.steps=10", "trainer.prompts_per_step=5", "trainer.save_every=3"]
    run += ["cluster.placement=split", f"trainer.max_staleness={ahead}"]
    whole = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/whole"])
    stop_before(5, run)
    steps = drawn(folder := rlvlm.train(run))
    assert steps == drawn(whole) and (
        ahead or comparable(metrics(folder)) == comparable(metrics(whole))
    )
    few = [sum(row < 6 for row in step) for step in steps]
    assert set(few) == {3, 4} and {sum(few[i : i + 8]) for i in range(3)} == {30}
    assert [line["source/few/prompts"] for line in metrics(folder)] == few
    seen = Counter(row for step in steps for row in step)
    assert {seen[row] for row in range(5)} <= {7, 8} and 5 not in seen
    assert {count for row, count in seen.items() if row > 5} == {1}
    rewards = [line["reward"] for line in rollouts(folder, 10) if line["row"] > 5]
    assert metrics(folder)[-1]["source/many/reward"] == pytest.approx(sum(rewards) / len(rewards))


@pytest.mark.parametrize(
    ("size", "rounds", "ahead", "varied"),
    [
        pytest.param(4, 2, 0, 3, id="replaced"),
        extra(4, 1, 0, 1000),  # The rounds run out.
        pytest.param(2, 1, 1, 1000, id="running ahead", marks=pytest.mark.extra),
        extra(3, 3, 2, 3),
    ],
)
def test_dynamic_sampling_trains_each_entrys_share(run, tmp_path, size, rounds, ahead, varied):
    """Of the heavier entry's rows, only one in `varied` is informative. All the other's are."""
    hard = [{"prompt": "Go.", "answer": int(index % varied == 1)} for index in range(60)]
    write_jsonl(tmp_path / "few.jsonl", hard)
    write_jsonl(tmp_path / "many.jsonl", rows("many", 40, answer=1))
    (tmp_path / "varies.py").write_text(VARIES)
    run += [f"reward.functions=[{tmp_path}/varies.py:varies]", "data.shuffle=false"]
    run += [f"algorithm.dynamic_sampling_rounds={rounds}", f"trainer.prompts_per_step={size}"]
    run += ["cluster.placement=split", f"trainer.max_staleness={ahead}", "trainer.steps=8"]
    stop_before(4, [*run, "trainer.save_every=3"])
    lines = metrics(rlvlm.train(run))
    heavier = [line["source/few/prompts"] for line in lines]
    assert [line["source/many/prompts"] for line in lines] == [size - count for count in heavier]
    assert sum(heavier) == pytest.approx(0.75 * 8 * size, abs=1 if ahead else 0)
    if not ahead and varied == 3:
        assert {line["groups/constant"] for line in lines} == {0}
    elif not ahead:  # Each entry counts by its share, though only one was sampled again.
        assert lines[-1]["sampling/reward_mean"] == 0.25 * 0.5


def test_new_weights_apply_from_the_resume_and_none_at_all_are_refused(run, capsys):
    run += ["trainer.steps=4", "trainer.prompts_per_step=4", "trainer.save_every=2"]
    stop_before(3, run)
    assert command("train", *run, "data.weights=null") == 2
    assert "data.weights was [3.0, 1.0] and is now None" in capsys.readouterr().err
    lines = metrics(rlvlm.train([*run, "data.weights=[1,3]"]))
    assert [line["source/few/prompts"] for line in lines] == [3, 3, 1, 1]


def test_an_epoch_has_as_many_prompts_as_all_entries_have_rows(run):
    own = ["trainer.steps=null", "trainer.prompts_per_step=4"]
    folder = rlvlm.train([*run, *own], train_data=[rows("a", 3), rows("b", 7)])
    assert [len(step) for step in drawn(folder)] == [4, 4, 2]
    assert metrics(folder)[0]["source/0/prompts"] == 3


@pytest.mark.parametrize("content", ["", json.dumps({"prompt": "<image>"}) + "\n"])
def test_an_entry_with_no_usable_row_is_named(run, tmp_path, content):
    (tmp_path / "few.jsonl").write_text(content)
    with pytest.raises(UserError, match="few"):
        rlvlm.train(run)


def test_each_entry_has_its_own_template_system_prompt_and_pixel_limit(tiny, tmp_path, monkeypatch):
    run = small_run(tiny("qwen3_vl"), tmp_path) + ["algorithm.kl_coef=0", "trainer.steps=1"]
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [image_row(size=(64, 64))])
    (tmp_path / "small").write_text("Small: {{ content }}")
    small = (
        "{path:rows.jsonl,name:small,prompt_template:small,system_prompt:Brief.,max_pixels:1024}"
    )
    entries = f"[{small},rows.jsonl,{{path:rows.jsonl,system_prompt:''}}]"
    run += [f"data.train={entries}", f"data.val={entries}", "data.system_prompt=Usual."]
    rlvlm.check([*run, "check.engines=false", "trainer.output_dir=checked"])
    own, usual, bare = read_jsonl(tmp_path / "checked/rows.jsonl")
    assert "Brief." in own["prompt"] and "Small: " in own["prompt"] and "Usual." in usual["prompt"]
    assert "Small" not in usual["prompt"] and "system" not in bare["prompt"]
    assert own["prompt_tokens"] - len("Small: ") == usual["prompt_tokens"] - 16 + 4
    line = metrics(folder := rlvlm.train(run))[-1]
    assert line.keys() >= {"source/small/reward", "source/small/length", "val/source/small"}
    monkeypatch.chdir("/")
    assert (
        rlvlm.evaluate([f"run={folder}"])["sources"]["small"]["reward"] == line["val/source/small"]
    )


@pytest.mark.parametrize("weights", ["null", "[1,1]"])
@pytest.mark.extra
def test_rows_that_are_always_solved_are_dropped_and_stay_so_on_a_resume(run, tmp_path, weights):
    write_jsonl(tmp_path / "few.jsonl", rows("a", 2, answer="easy") + rows("b", 1, answer="luck"))
    write_jsonl(tmp_path / "many.jsonl", rows("c", 3))
    (tmp_path / "solver.py").write_text(SOLVER)
    run += [f"reward.functions=[{tmp_path}/solver.py:accuracy]", f"data.weights={weights}"]
    run += ["trainer.steps=12", "trainer.prompts_per_step=2", "data.drop_solved_after=2"]
    run += ["data.shuffle=false", "trainer.save_every=1"]
    whole = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/whole"])
    stop_before(3, run)
    stop_before(7, run)
    assert drawn(folder := rlvlm.train(run)) == drawn(whole)
    seen = Counter(row for step in drawn(folder) for row in step)
    assert seen[0] == seen[1] == 2 and min(seen[row] for row in range(2, 6)) >= 4
    assert metrics(folder)[-1]["data/dropped_rows"] == 2


def test_the_last_solved_rows_are_kept_to_fill_the_steps(run, capsys):
    own = ["data.weights=null", "data.drop_solved_after=1", "trainer.steps=4"]
    ones = [lambda completions: [1] * len(completions)]
    steps = drawn(rlvlm.train([*run, *own], train_data=rows("a", 5), rewards=ones))
    assert len(set(steps[-1])) == 3 and capsys.readouterr().out.count("Nearly all rows") == 1


def test_a_bad_row_that_the_scan_did_not_reach_is_no_change_of_the_data(run, tmp_path, capsys):
    write_jsonl(tmp_path / "few.jsonl", [*rows("a", 3), {"prompt": "long " * 99}])
    run += ["data.max_prompt_tokens=99", "data.drop_solved_after=1", "trainer.save_every=1"]
    stop_before(2, run)
    rlvlm.train([*run, "check.scan_s=0"])
    assert "changed" not in capsys.readouterr().out.lower().replace(str(tmp_path).lower(), "")


def test_a_row_that_a_loop_edits_keeps_its_entry_and_a_plain_dict_has_none(run):
    with rlvlm.Session([*run, "trainer.prompts_per_step=4", "algorithm.kl_coef=0"]) as session:
        groups = session.sample([row | {"prompt": "Edited."} for row in session.draw()])
        assert Counter(group.entry for group in groups) == {0: 3, 1: 1}
        of_many = [group for group in groups if group.entry == 1]
        assert {row["prompt"].split()[0] for row in session.draw(replacing=of_many)} == {"many"}
        line = session.update(groups)
        assert (line["source/few/prompts"], line["source/many/prompts"]) == (3, 1)
        outside = session.sample([{"prompt": "From no file."}])
        for call in (session.draw, session.count_as_spare):
            with pytest.raises(UserError, match=r"groups\[1\] is in no entry"):
                call(of_many + outside)
