"""What a reward function gets by naming it, in a real run."""

import pytest

import rlvlm
from rlvlm.settings.reward import RewardSettings
from tests.rows import mixed_rows, read_jsonl
from tests.runs import metrics, rollouts, small_run
from tests.scoring import RewardRequest, Scorer

pytestmark = pytest.mark.usefixtures("local")

FUNCTIONS = """
def sees(completions, images, videos, image_paths, messages, step, environments, log_extra):
    log_extra("images", [[(*i.size, *i.getpixel((0, 0))) for i in own] for own in images])
    log_extra("videos", [[[frame.size for frame in clip] for clip in own] for own in videos])
    others = dict(paths=image_paths, messages=messages, step=step, env=environments)
    for name, values in others.items():
        log_extra(name, values)
    return [len(text) for text in completions]

async def verl(data_source, solution_str, ground_truth, extra_info, images, step):
    return {"score": 0, "images": len(images), "step": step}

def easyr1(reward_inputs, images):
    return [{"overall": 0, "images": len(own)} for own in images]

def unnamed(completions: list[str], **columns):
    assert not columns.keys() & {*"images videos messages step trainer_state log_metric".split()}
    return [0] * len(completions)

def trl(prompts, completions, **kwargs):
    state, log = kwargs["trainer_state"], kwargs["log_metric"]
    figures = dict(done=state.global_step, most=state.max_steps, epoch=state.epoch, loss=-5)
    for name, value in figures.items():
        log(name, value)
    log("letters", len(prompts[0]))
    return [0] * len(completions)
"""


def test_pictures_messages_the_step_and_trls_logging(tiny, tmp_path):
    run = small_run(tiny("qwen3_vl"), tmp_path, "image video")
    (file := tmp_path / "mine.py").write_text(FUNCTIONS)
    names = ",".join(f"{file}:{name}" for name in ("sees", "verl", "easyr1", "unnamed", "trl"))
    run += [f"reward.functions=[{names}]", "trainer.prompts_per_step=4", "algorithm.kl_coef=0"]
    run += [f"data.val={tmp_path}/rows.jsonl", "model.processor.max_pixels=512"]
    folder, rows = rlvlm.train(run), mixed_rows("image video")
    for line in rollouts(folder, 2):
        row, seen = rows[line["row"]], line["extra"]
        images, count = row.get("images", []), len(row.get("images", []))
        assert seen["images"] == [[*image.size, *image.getpixel((0, 0))] for image in images]
        assert seen["videos"] == [[[32, 32]] * 4] * ("videos" in row)
        assert seen["paths"] == [f"{tmp_path}/images{line['row']}_{i}.png" for i in range(count)]
        assert (seen["messages"], seen["step"], seen["env"]) == (line["messages"], 2, None)
        parts = line["reward_parts"]
        assert (parts["verl/images"], parts["easyr1/images"], parts["verl/step"]) == (
            count,
            count,
            2,
        )
        assert line["reward"] is not None
    start, _, last = metrics(folder)
    assert [last[name] for name in ("done", "most", "epoch", "logged/loss")] == [1, 2, 1, -5]
    assert last["letters"] == sum(len(row["prompt"]) for row in rows) / 4 and last["loss"] != -5
    assert (start["val/done"], last["val/done"]) == (0, 2)
    assert read_jsonl(folder / "validation/step_000002.jsonl")[0]["extra"]["step"] == 2


def test_a_column_an_option_and_a_default_each_keep_their_meaning():
    def column(completions, step, messages):
        return [step[0] + messages[0]]

    def option(completions, images):
        return [images]

    def default(completions, step=0.25):
        return [step]

    settings = RewardSettings(processes=1, kwargs={"option": {"images": 7}})
    with Scorer(settings, [column, option]) as scorer:
        mine = scorer.score([RewardRequest(0, "?", ["a"], [[0]], {"step": 3, "messages": 1})])
    assert mine.parts["column"] == [[4]] and mine.parts["option"] == [[7]]
    settings = RewardSettings(processes=1, conventions=["auto", "native"])
    with Scorer(settings, [default, lambda messages: [len(messages[0])]]) as scorer:
        assert scorer.score([RewardRequest(0, "?", ["abc"], [[0]], {})]).total == [[3.25]]
