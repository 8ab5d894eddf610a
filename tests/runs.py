"""Small runs of the real driver."""

import inspect
import itertools
import sys
from contextlib import nullcontext
from unittest import mock

import pytest

import rlvlm
from rlvlm.batch import collate
from rlvlm.settings import ClusterSettings
from rlvlm.trainer.cli import main
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.playing import starting
from rlvlm.trainer.run import run as run_module
from rlvlm.trainer.run.steps import Steps
from rlvlm.workers import roles
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.runtime.event_loop import together, wait
from rlvlm.workers.runtime.hardware import Hardware
from rlvlm.workers.runtime.placement import Cluster, Placement
from rlvlm.workers.runtime.slots import Demand, on_cpus, sized
from rlvlm.workers.runtime.supervisor import Restarts, Role, Supervisor
from rlvlm.workers.training.checkpoint_files import complete
from rlvlm.workers.training.client import TrainingClient
from rlvlm.workers.training.fsdp import FsdpEngine
from tests.oracle import gradients
from tests.rows import mixed_rows, read_jsonl, text_row, write_jsonl
from tests.tiny import QWEN_IMAGE, template

REWARD = """
def checksum(completions: list[str], completion_ids, **columns):
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


def small_run(model, folder, modalities="image"):
    """Overrides for two steps on a few mixed rows, with the files that they name."""
    folder.mkdir(exist_ok=True)
    texts = [text_row() | {"prompt": f"Name number {index}."} for index in range(3)]
    write_jsonl(folder / "rows.jsonl", mixed_rows(modalities) if modalities else texts)
    (folder / "reward.py").write_text(REWARD)
    return [
        f"model.path={model}",
        f"data.train={folder}/rows.jsonl",
        f"reward.functions=[{folder}/reward.py:checksum]",
        f"trainer.output_dir={folder}/run",
        "trainer.steps=2",
        "trainer.prompts_per_step=3",
        "rollout.n=3",
        "rollout.max_tokens=6",
        "actor.lr=1e-3",
        "model.dtype=float32",
        "rollout=transformers",
        "actor.gradient_checkpointing=false",
    ]


def text_run(tiny, folder):
    """The quickest run, for tests in which neither media nor the reference plays a part."""
    return [*small_run(tiny("llama"), folder, ""), "algorithm.kl_coef=0"]


def placement_on(workers):
    """A Placement that takes its processes from `workers(role, count)`, and needs no cluster."""

    class Given(Placement):
        def _plan(self, demands, placement, late):
            return on_cpus(sized(demands, placement, []), placement, ["here"])

        def _reserve(self):
            return True

        def intact(self):
            return True

        def other_nodes(self, groups):
            return {}

        async def start(self, *names):
            return {name: workers(name, len(self.plan[name])) for name in names}

    return Given


def use_workers(workers, patch):
    """Makes runs take their processes from `workers(role, count)`."""
    patch.setattr(roles, "Placement", placement_on(workers))
    patch.setattr(roles, "start_local_workers", lambda count, cleanup, node: workers("data", 1))
    patch.setattr(Cluster, "survey", lambda wait_s: Cluster(False, Hardware.detect()))
    patch.setattr(run_module, "has_idle_gpus_only", lambda: True)
    for module in (run_module, starting):
        patch.setattr(module, "connected", nullcontext)


class Blocking:
    """An object of the driver's whose `async` methods are waited for."""

    def __init__(self, inner):
        vars(self)["inner"] = inner

    def __getattr__(self, name):
        value = getattr(self.inner, name)
        if inspect.iscoroutinefunction(value):
            return lambda *args, **named: wait(value(*args, **named))
        return value

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

    def save_checkpoint(self, folder):
        self.begin_checkpoint(folder)
        return complete(folder, self.checkpoint_files())


def start_groups(workers, *table, sync="auto"):
    """The clients of some roles, without a run around them."""
    # Under the limit in scripts/test, so that a stuck worker fails its test and is named.
    settings = ClusterSettings(sync=sync, timeout_s=300)
    demands = {role.name: role.demand for role in table}
    placement = placement_on(workers)(Cluster(False, Hardware.detect()), demands, settings, None)
    supervisor = Supervisor(placement, Restarts(0))
    wait(supervisor.start(table))
    wait(supervisor.load(*demands))
    supervisor.restarts.started = True
    return [*map(Blocking, supervisor.clients.values())]


def actor_role(setup, ranks=1):
    return Role("actor", TrainingClient, setup.actor.engine, setup, Demand(ranks))


def rollout_role(setup, engine, replicas=1):
    return Role("rollout", RolloutClient, engine, setup, Demand(replicas), weights_from="actor")


def sampled_by(rollout, groups, sampling):
    async def sample(group):
        request = Request(group.prompt, sampling, group.seed, group.row, for_training=True)
        group.episodes = await rollout.inner.sample(request)

    wait(together(map(sample, groups)))
    return collate(groups)


def before_call(patch, owner, method, number, action):
    """Runs `action` before that call of the method, counting from 1."""
    original, calls = getattr(owner, method), itertools.count(1)

    def wrapped(*args, **kwargs):
        if next(calls) == number:
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, method, wrapped)


def before_step(patch, number, action):
    """Runs `action` once the step before is recorded and saved."""
    start = Steps._start

    def watched(steps, step):
        if step == number:
            steps.checkpoints.settle()
            action()
        start(steps, step)

    patch.setattr(Steps, "_start", watched)


def metrics(folder):
    return read_jsonl(folder / "metrics.jsonl")


def rollouts(folder, step):
    return read_jsonl(folder / f"rollouts/step_{step:06d}.jsonl")


def command(*arguments):
    """Runs the command line in this process, and gives its exit status."""
    with mock.patch.object(sys, "argv", ["rlvlm", *map(str, arguments)]):
        try:
            main()
        except SystemExit as stop:
            return stop.code
    return 0


def comparable(lines):
    """Metrics without times and memory."""
    varying = ("time/", "memory/")
    return [{k: v for k, v in line.items() if not k.startswith(varying)} for line in lines]


def assert_recipe_runs(tiny, tmp_path, recipe):
    settings = compose([f"recipe={recipe}"])
    families = {
        "SmolVLM-": "idefics3",
        "SmolVLM2": "smolvlm",
        "2.5-VL": "qwen2_5_vl",
        "3-VL": "qwen3_vl",
        "Qwen3.5": "qwen3_5",
    }
    family = next((f for part, f in families.items() if part in settings.model.path), "qwen2")
    modalities = "video" if "video" in recipe else "" if family == "qwen2" else "image"
    scaled = small_run(tiny(family), tmp_path, modalities)
    scaled += ["trainer.epochs=null", f"data.val={tmp_path}/rows.jsonl"]
    if "drawn:" in str(settings.data.train):
        scaled += [f"data.train={settings.data.train}", "check.scan_s=0"]
    if "max_image_size" in settings.model.processor:
        scaled += [f"model.processor.{key}.longest_edge=16" for key in ("size", "max_image_size")]
        scaled += ["model.processor.image_seq_len=1"]
    elif "min_pixels" in settings.model.processor:
        scaled += ["model.processor.min_pixels=256"]
    if settings.data.template_kwargs:  # The tiny model's template must read them.
        reads = "{% if enable_thinking %}{% endif %}" + template(QWEN_IMAGE)
        (tmp_path / "chat.jinja").write_text(reads)
        scaled += [f"model.chat_template={tmp_path}/chat.jinja"]
    scaled += ["actor.context_parallel=1"]
    if "30b" in recipe:
        scaled += [f"model.path={tiny('qwen3_vl_moe')}", "rollout.workers=1", "actor.workers=1"]
        scaled += ["reference.workers=1", "actor.tensor_parallel=1", "actor.expert_parallel=1"]
        scaled += ["rollout.tensor_parallel=1"]
    scaled = [text for text in scaled if not text.startswith("reward.")]
    played = settings.env.factory or settings.env.agent
    if played:
        scaled += ["trainer.val_every=0"]
    if settings.env.kwargs:  # Its environment makes the problems, and the pictures.
        scaled += ["env.max_turns=2", "env.concurrency=2", "data.max_prompt_tokens=2048"]
        scaled += ["data.train=null"]
    if "max_pixels" in settings.model.processor and settings.env.kwargs:
        scaled += ["model.processor.max_pixels=4096"]
    if settings.env.kwargs and settings.algorithm.supervised:
        scaled += [f"data.train={tmp_path}/demonstrations.jsonl"]
        assert command("demonstrate", f"recipe={recipe}", *scaled) == 0
    scaled += ["data.columns.answer=null", "data.max_prompt_tokens=2048"] * bool(settings.env.tools)
    if settings.algorithm.supervised:
        scaled += ["data.val=null"]
    # The gradient is only rounding, but Adam takes a full step on it, and old samples then differ.
    scaled += ["actor.lr=1e-8"] * bool(settings.trainer.max_staleness)
    lines = metrics(rlvlm.train([f"recipe={recipe}", *scaled]))
    if settings.algorithm.supervised:
        assert lines[0]["loss"] > lines[1]["loss"] > 0
        return
    if played:
        assert lines[-1]["mismatch/mean_abs"] < 1e-4 and lines[-1]["reward/env"] == 0
        return
    assert [line["step"] for line in lines] == [0, 1, 2]
    assert lines[-1]["mismatch/mean_abs"] < 1e-4 and "val/reward/accuracy" in lines[-1]


def recorded_gradients(patch):
    """A list that gets each update's gradients, from engines that run in this process."""
    found, clip = [], FsdpEngine._clip_gradients
    patch.setattr(
        FsdpEngine, "_clip_gradients", lambda e: found.append(gradients(e.model)) or clip(e)
    )
    return found


async def no_sync(rollout):
    """Stands in for `RolloutClient.load_weights`."""


def interrupt():
    raise KeyboardInterrupt


def stop_before(step, overrides):
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, step, interrupt)
        assert command("train", *overrides) == 130


async def batch_by_batch(player, prompts, options, on_batch):
    """Stands in for validation's stream."""
    while drawn := await prompts.take():
        groups = [row.seeded(player.settings.trainer.seed, "validation") for row in drawn]
        on_batch(await player.play_batch(groups, options))
