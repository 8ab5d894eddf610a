"""The command line, up to the point where workers would start."""

import json
import re
import sys
from dataclasses import replace

import pytest
import yaml

from rlvlm.errors import UserError
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.commands import train
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.logs import trackers
from rlvlm.trainer.playing import starting
from rlvlm.trainer.run import run as run_module
from rlvlm.trainer.storage.folder import claimed_folder, write_settings
from rlvlm.workers.training.megatron import families
from tests.processes import shell
from tests.rows import image_row, picture, read_jsonl, text_row, write_jsonl
from tests.runs import command, small_run

JUDGE, SERVER = "reward.functions=[judge]", "reward.kwargs.judge={url:http://127.0.0.1,model:m}"
WRONG_FOR_A_JUDGE = {
    **{"promt": "x", "prompt": "absent.txt", "api_key": "x", "api_key_env": "NOT_SET", "path": "x"},
    **{"images": 2, "max_tokens": 0, "temperature": -1, "max_retries": -1, "extra_body": 1},
    **{"tensor_parallel": 2, "engine_kwargs": "{a:1}", "model": 3},
}


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    for module in (run_module, starting):
        monkeypatch.setattr(module, "connected", lambda: pytest.fail("Ray was started"))
    monkeypatch.chdir(tmp_path)
    return small_run(tiny("qwen3_vl"), tmp_path)


@pytest.mark.parametrize(
    ("overrides", "causes"),
    [
        ("actor.lrr=1", ["no setting actor.lrr", "Did you mean actor.lr?"]),
        ("+actor.lrr=1", ["no setting actor.lrr"]),
        ("recipie=quickstart", ["Did you mean recipe?"]),
        ("recipe=quick", ["recipe/quick", "quickstart"]),
        ("algorithm=ppo", ["algorithm/ppo", "dapo"]),
        ("data.columns.prompt=''", ["data.columns.prompt=''", "without env.factory"]),
        ("rollout.n=many", ["rollout.n", "many"]),
        ("rollout.n=1", ["rollout.n=1", "2 or more"]),
        ("rollout.temperature=0", ["rollout.temperature"]),
        ("actor.lr=nan", ["actor.lr"]),
        ("actor.workers=0", ["actor.workers=0"]),
        ("data.system_prompt=a(b", ["Quote a value"]),
        ("data.train=absent.jsonl", ["data.train", "absent.jsonl"]),
        ("data.val=absent.jsonl", ["data.val", "absent.jsonl"]),
        ("data.train=drawn:cats@train", ["drawn:circles@train"]),
        ("reward.functions=[absent.py:f]", ["absent.py"]),
        ("model.path=nobody/nothing", ["model.path=nobody/nothing"]),
        ("model.path=./absent", ["model.path=", "absent"]),
        ("model.path=null", ["model.path is not set"]),
        ("model.processor.max_pixel=9", ["model.processor.max_pixel"]),
        ("data.max_prompt_tokens=41", ["row 2", "data.max_prompt_tokens=41"]),
        ("trainer.output_dir=reward.py", ["trainer.output_dir"]),
        ("trainer.epochs=1", ["trainer.steps", "trainer.epochs"]),
        ("algorithm.mini_batches=4", ["algorithm.mini_batches", "trainer.prompts_per_step"]),
        ("rollout.top_p=1.1", ["rollout.top_p=1.1"]),
        ("rollout.top_k=-1", ["rollout.top_k=-1"]),
        ("rollout.min_p=2", ["rollout.min_p=2"]),
        ("rollout.val.min_p=-1", ["rollout.val.min_p=-1"]),
        ("rollout.stop=['']", ["rollout.stop=", "none empty"]),
        ("rollout.stop=end", ["rollout.stop"]),
        ("rollout.val.stop=[[a]]", ["rollout.val.stop"]),
        ("actor.vision_lr=-1", ["actor.vision_lr=-1"]),
        ("actor.vision_lr=1e-5 model.freeze_vision=true", ["actor.vision_lr", "freeze_vision"]),
        ("trainer.best=val/reward", ["trainer.best", "data.val"]),
        ("trainer.best=val/reward trainer.val_every=0", ["trainer.best", "trainer.val_every"]),
        ("reward.concurrency=0", ["reward.concurrency=0"]),
        ("data.weights=[1,2]", ["data.weights", "which has 1"]),
        ("data.weights=[0]", ["data.weights=[0.0]", "above 0 for some entry"]),
        ("data.weights=[-1]", ["data.weights=-1"]),
        ("data.weights=[nan]", ["data.weights=nan"]),
        ("data.drop_solved_after=0", ["data.drop_solved_after=0"]),
        ("data.train=[{path:rows.jsonl,max_pixel:9}]", ["no setting data.train[0].max_pixel"]),
        ("data.train=[{path:rows.jsonl,max_pixels:0}]", ["data.train[0].max_pixels=0"]),
        ("data.train=[rows.jsonl,{path:rows.jsonl,name:[a]}]", ["data.train[1].name"]),
        ("data.val=[{path:rows.jsonl,prompt_template:no.j2}]", ["data.val[0].prompt_template"]),
        ("data.val=[{path:rows.jsonl,system_prompt:3}]", ["data.val[0].system_prompt"]),
        ("data.train=[{pth:rows.jsonl}]", ["no setting data.train[0].pth"]),
        ("algorithm=distill", ["teacher.path is not set"]),
        ("teacher.path=./absent", ["teacher.path=./absent"]),
        ("teacher.workers=2", ["teacher.workers", "teacher.path"]),
        ("teacher.path=any teacher.workers=0", ["teacher.workers=0"]),
        ("teacher.revision=main", ["teacher.revision", "teacher.path"]),
        (
            "teacher.path=${model.path} teacher.processor.max_pixel=9",
            ["teacher.processor.max_pixel"],
        ),
        ("algorithm.distill_coef=2", ["algorithm.distill_coef", "teacher.path"]),
        ("teacher.path=any algorithm.distill_coef=0", ["algorithm.distill_coef=0"]),
        ("algorithm.supervised=maybe", ["algorithm.supervised"]),
        ("algorithm=sft teacher.path=any", ["teacher.path", "algorithm=sft"]),
        ("algorithm=sft data.drop_solved_after=1", ["data.drop_solved_after", "algorithm=sft"]),
        ("algorithm=sft data.columns.answer=''", ["row 0", "no answer to learn"]),
        (JUDGE, ["reward.kwargs.judge.url", "reward.kwargs.judge.path"]),
        (f"{JUDGE} reward.kwargs.judge.url=localhost", ["reward.kwargs.judge.url=localhost"]),
        (f"{JUDGE} reward.kwargs.judge.url=http://127.0.0.1", ["reward.kwargs.judge.model"]),
        (f"{JUDGE} reward.kwargs.judge.path=./absent", ["reward.kwargs.judge.path=./absent"]),
        *[
            (
                f"{JUDGE} {SERVER} reward.kwargs.judge.{name}={value}",
                [f"reward.kwargs.judge.{name}"],
            )
            for name, value in WRONG_FOR_A_JUDGE.items()
        ],
        ("rollout.val.n=4", ["rollout.val.n", "rollout.val.temperature"]),
        ("algorithm=sapo algorithm.dual_clip=3", ["algorithm.dual_clip", "algorithm.loss"]),
        ("model.lora.rank=4 reference.workers=2", ["model.lora.rank", "reference.workers"]),
        ("algorithm.kl_coef=0 reference.workers=2", ["algorithm.kl_coef", "reference.workers"]),
        ("reward.functions=[accuracy] data.columns.answer=''", ["data.columns.answer"]),
        ("actor.tensor_parallel=2", ["actor.tensor_parallel", "actor=megatron"]),
        ("actor=megatron actor.context_parallel=2", ["actor.context_parallel", "actor=fsdp"]),
        ("actor.replay_routing=true", ["no experts", "actor.replay_routing"]),
        ("algorithm=sft actor.replay_routing=true", ["actor.replay_routing", "algorithm=sft"]),
        ("actor.context_parallel=3", ["actor.context_parallel=3", "a divisor of 4"]),
        ("actor.context_parallel=2 actor.workers=3", ["workers=3", "actor.context_parallel"]),
        ("actor.context_parallel=2 actor.compile=true", ["actor.compile", "context_parallel"]),
        ("actor=megatron actor.tensor_parallel=4", ["key-value heads (2)", "would work: 1, 2."]),
        ("actor=megatron actor.pipeline_parallel=3", ["layers (2)", "would work: 1, 2."]),
        ("actor=megatron actor.expert_parallel=2", ["actor.expert_parallel", "would work: 1."]),
        ("actor=megatron actor.tensor_parallel=2 actor.workers=3", ["workers=3", "multiple of 2"]),
        ("trainer.max_staleness=1", ["trainer.max_staleness", "cluster.placement=split"]),
        ("trainer.max_staleness=-1", ["trainer.max_staleness=-1"]),
        (
            "trainer.max_staleness=1 cluster.placement=split algorithm.rollout_correction=none",
            ["trainer.max_staleness", "algorithm.rollout_correction"],
        ),
        ("cluster.sync=nccl", ["cluster.sync=nccl", "cluster.placement=split"]),
        ("actor.shard_size=2 actor.workers=3", ["actor.workers=3", "actor.shard_size"]),
        ("trainer.keep_checkpoints=0", ["trainer.keep_checkpoints=0"]),
        ("trainer.trackers=[comet]", ["trainer.trackers=comet", "tensorboard, wandb, mlflow"]),
        ("model.lora.alpha=8", ["model.lora.alpha", "model.lora.rank"]),
        ("rollout.ignore_eos=true algorithm.mask_truncated=true", ["ignore_eos", "mask_truncated"]),
    ],
)
def test_a_mistake_exits_2_with_its_cause_before_any_worker_starts(run, capsys, overrides, causes):
    assert command("train", *run, *overrides.split()) == 2
    message = capsys.readouterr().err
    assert message.startswith("rlvlm: ") and "Traceback" not in message
    assert all(cause in message for cause in causes), message


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("rollout.temprature", "rollout.temperature"),
        ("rolout.n", "rollout.n"),
        ("model.paht", "model.path"),
        ("trainer.step", "trainer.steps"),
        ("rollout.maxtokens", "rollout.max_tokens"),
        ("model.lora_rank", "model.lora.rank"),
        ("reward.timeout", "reward.timeout_s"),
        ("lr", "actor.lr"),
        ("actor.kl_coef", "algorithm.kl_coef"),
        ("trainer.max_tokens", "env.max_tokens or rollout.max_tokens"),
        ("actor.learning_rate", None),
        ("rollout.min_tokens", None),
        ("data.path", None),
        ("data.max_response_length", None),
        ("trainer.batch_size", None),
        ("trainer.nnodes", None),
        ("workers", None),
    ],
)
def test_a_misspelt_key_suggests_the_one_that_was_meant_or_none(given, meant):
    with pytest.raises(UserError) as error:
        compose([f"{given}=1"])
    assert str(error.value) == f"There is no setting {given}." + f" Did you mean {meant}?" * bool(
        meant
    )


def test_the_cpu_recipe_brings_no_data_and_the_quickstarts_is_pointed_out(run, capsys):
    own, quickstart = compose(["recipe=cpu"]), compose(["recipe=quickstart"])
    assert own.data == DataSettings() and own.trainer.steps is None
    assert own.model == replace(quickstart.model, freeze_vision=False)
    first = compose(["recipe=cpu_sft"])
    assert first.algorithm.supervised and (first.model, first.data) == (own.model, own.data)
    command("check", *run, "check.engines=false", "data.val=drawn:clips@val")
    assert "use recipe=cpu" in capsys.readouterr().out


GROUNDING = """
from PIL import Image

class Module:
    @staticmethod
    def iou_reward(completions, solution, **kwargs):
        sizes = [Image.open(paths[0]).size for paths in kwargs["image_path"]]
        assert sizes[0] == (48, 32) and solution[0] == "<answer> [1, 2, 30, 20] </answer>"
        return [float(c[0]["content"] in s) for c, s in zip(completions, solution)]
"""


def test_vlm_r1s_rows_and_method_work_as_they_are(run, tmp_path, capsys):
    turns = [{"from": "human", "value": "<image>Cat?"}, {"from": "gpt", "value": [1, 2, 30, 20]}]
    write_jsonl(tmp_path / "rows.jsonl", [{"image": picture(0), "conversations": turns}])
    (tmp_path / "mine.py").write_text(GROUNDING)
    functions = "reward.functions=[mine.py:Module.iou_reward,iou]"
    assert command("check", *run, "check.engines=false", functions) == 0
    assert "Rewards for each row's own answer: 2\n" in capsys.readouterr().out
    assert read_jsonl(tmp_path / "run/rows.jsonl")[0]["answer"] == [1, 2, 30, 20]


BLIND = """
def constant(completions: list[str], **columns):
    return [0.5] * len(completions)

def tags_only(completions: list[str], **columns):
    return [float("<answer>" in text) for text in completions]

def boxed(completions: list[str], answer, **columns):
    return [float("boxed{%s}" % a in text) for text, a in zip(completions, answer)]
"""


def test_check_warns_of_a_reward_that_cannot_tell_the_answer_from_nonsense(run, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(BLIND)
    names = "accuracy,format,mine.py:constant,mine.py:tags_only,mine.py:boxed"
    assert command("check", *run, "check.engines=false", f"reward.functions=[{names}]") == 0
    warned = re.findall(r"Warning: The reward (\w+) scores", capsys.readouterr().out)
    assert warned == ["constant", "tags_only"]


def test_a_model_of_an_unknown_kind_is_refused(run, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    assert command("train", *run, f"model.path={tmp_path}") == 2
    assert "is a t5 model" in capsys.readouterr().err


def test_an_earlier_run_is_never_overwritten(run, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
    assert command("train", *run) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert read_jsonl(tmp_path / "run/metrics.jsonl") == [{"step": 1}]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "adapter", "report.html"])
def test_the_users_own_files_are_never_overwritten(run, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("mine")
    assert command("train", *run) == 2
    assert (tmp_path / "run" / name).read_text() == "mine"


def test_megatron_says_what_it_takes_and_how_to_install_it(run, tiny, capsys, monkeypatch):
    assert command("train", *run, "actor=megatron", f"model.path={tiny('llava')}") == 2
    assert "qwen3_vl_moe; actor=fsdp takes any model" in capsys.readouterr().err
    monkeypatch.setattr(families, "find_spec", lambda name: None)
    assert command("train", *run, "actor=megatron") == 2
    assert "pip install '.[megatron]'" in capsys.readouterr().err


def test_a_tracker_that_is_not_installed_is_named(run, capsys, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    assert command("train", *run, "trainer.trackers=[wandb]") == 2
    assert "pip install '.[wandb]'" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["null", "out"])
def test_nothing_lands_in_a_jobs_temporary_folder(run, tmp_path, capsys, monkeypatch, setting):
    (copy := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(copy)
    assert command("train", *run, f"trainer.output_dir={setting}") == 2
    assert "which Ray deletes" in capsys.readouterr().err and not list(copy.iterdir())


def test_two_runs_cannot_share_a_folder(run, capsys):
    with claimed_folder(compose(run), "train"):
        assert command("train", *run) == 2
    assert "Another run is writing" in capsys.readouterr().err


def test_help_lists_commands_and_recipes(capsys):
    assert command("--help") == 0
    shown = capsys.readouterr().out
    assert all(
        word in shown for word in ("train", "eval", "check", "export", "report", "quickstart")
    )
    assert command("trian") == 2


def test_cfg_job_prints_the_settings_with_a_recipe_of_the_users(run, tmp_path, capsys):
    (tmp_path / "mine/recipe").mkdir(parents=True)
    (tmp_path / "mine/recipe/own.yaml").write_text("# @package _global_\nrollout: {n: 5}")
    arguments = ["recipe=own", "model.processor.max_pixels=9", "--config-dir", tmp_path / "mine"]
    assert command("train", *arguments, "--cfg", "job") == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["rollout"]["n"], printed["model"]["processor"]) == (5, {"max_pixels": 9})


def test_python_takes_a_recipe_of_the_users_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my conf/recipe").mkdir(parents=True)
    text = "# @package _global_\ndefaults: [cpu, _self_]\nrollout: {n: 5}"
    (tmp_path / "my conf/recipe/own.yaml").write_text(text)
    for overrides in (
        ["recipe=own", "--config-dir", "my conf"],
        ["--config-dir=my conf", "recipe=own"],
        {"recipe": "own", "--config-dir": tmp_path / "my conf"},
    ):
        assert compose(overrides).rollout.n == 5
    for flags, message in ((["--config-dir"], "a folder that"), (["-m"], "command line")):
        with pytest.raises(UserError, match=message):
            compose(["recipe=cpu", *flags])


def test_multirun_gives_each_job_its_own_folder(run, tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr(train, "run", lambda s: jobs.append((s.trainer.seed, s.trainer.output_dir)))
    assert command("train", "--multirun", *run, "trainer.seed=3,4") == 0
    assert jobs == [(3, f"{tmp_path}/run/0"), (4, f"{tmp_path}/run/1")]
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_saved_settings_can_be_run_again(run, tmp_path, monkeypatch):
    settings, jobs = compose([*run, "algorithm=gspo"]), []
    write_settings(settings, tmp_path)
    monkeypatch.setattr(train, "run", jobs.append)
    assert command("train", "--config-dir", tmp_path, "--config-name", "config") == 0
    assert jobs == [settings]
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_overrides_as_a_dict_keep_their_values():
    prompt = 'Don\'t say "a, b" in \\boxed{}\\'
    values = {"model.path": "a b/é", "data.system_prompt": prompt, "actor.betas": (0.5, 0.6)}
    settings = compose(values | {"model.processor": {"size": {"a": 1}}, "trainer.steps": None})
    assert (settings.model.path, settings.data.system_prompt) == ("a b/é", prompt)
    assert (settings.actor.betas, settings.model.processor) == ([0.5, 0.6], {"size": {"a": 1}})


@pytest.fixture
def with_bad_rows(run, tmp_path):
    two_tags = image_row() | {"prompt": "<image> or <image>?"}
    long = text_row() | {"prompt": "x" * 200}
    rows = [text_row() | {"answer": "007"}, two_tags, image_row(), long, image_row(1)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    cut = tmp_path / "images4_0.png"
    cut.write_bytes(cut.read_bytes()[:200])
    return [*run, "check.engines=false", "data.max_prompt_tokens=100"]


def test_check_reports_every_bad_row(with_bad_rows, tmp_path, capsys):
    assert command("check", *with_bad_rows) == 2
    message = capsys.readouterr().err
    assert "3 of 5 rows" in message and all(f"row {row} (" in message for row in (1, 3, 4))
    assert [line["row"] for line in read_jsonl(tmp_path / "run/bad_rows_train.jsonl")] == [1, 3, 4]


def test_check_writes_the_good_rows_and_calls_the_rewards(with_bad_rows, tmp_path, capsys):
    assert (
        command("check", *with_bad_rows, "data.on_bad_row=skip", "reward.functions=[accuracy]") == 0
    )
    shown = capsys.readouterr().out
    assert "1 image, 1 text" in shown and "Rewards for each row's own answer: 1, 1" in shown
    first, second = read_jsonl(tmp_path / "run/rows.jsonl")
    assert first["prompt"] == "<|im_start|>user\nName a number.<|im_end|>\n<|im_start|>assistant\n"
    assert (first["row"], first["answer"], first["prompt_tokens"]) == (0, "007", 33)
    assert (second["row"], second["prompt_tokens"]) == (2, 40)


def test_train_names_a_truncated_file_even_where_it_has_no_time_to_tokenise(with_bad_rows, capsys):
    assert command("train", *with_bad_rows, "check.scan_s=0") == 2
    assert "images4_0.png" in capsys.readouterr().err


def test_check_never_overwrites_the_data_that_it_reads(run, tmp_path, capsys):
    before = (tmp_path / "rows.jsonl").read_text()
    assert command("check", *run, "check.engines=false", f"trainer.output_dir={tmp_path}") == 2
    assert (tmp_path / "rows.jsonl").read_text() == before


COLLECTED = """
import contextlib, gc, sys, weakref
from rlvlm.trainer.cli import main

def report():
    with contextlib.suppress(SystemExit):
        main()

class Cycle: ...

report()
cycle = Cycle()
cycle.itself, alive = cycle, weakref.ref(cycle)
report()
del cycle
gc.collect()
print(gc.isenabled(), gc.get_freeze_count() > 0, alive())
"""


def test_only_a_commands_imports_are_kept_from_the_garbage_collector(tmp_path):
    done = shell(sys.executable, "-c", COLLECTED, "report", tmp_path / "missing")
    assert done.stdout.split() == ["True", "True", "None"]


@pytest.mark.parametrize("recipe", ["geometry3k_qwen3_vl_30b", "geometry3k_qwen3_vl_30b_megatron"])
def test_the_split_recipes_run_ahead_unless_an_override_rules_that_out(recipe):
    overrides = [
        "trainer.seed=1",
        "cluster.placement=colocated",
        "algorithm.rollout_correction=none",
    ]
    found = [compose([f"recipe={recipe}", own]).trainer.max_staleness for own in overrides]
    assert found == [2, 0, 0]
