"""The roles of a run. To add one, add an entry to `role_table`."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from rlvlm.algorithm.parts import needs_reference
from rlvlm.errors import UserError, require
from rlvlm.models.forward.routing import find_routers
from rlvlm.models.spec import ModelSpec
from rlvlm.plugins.sources import Sources
from rlvlm.rewards.judge_settings import JudgeSettings
from rlvlm.settings import ActorSettings, Settings
from rlvlm.workers.judge.client import JudgeClient
from rlvlm.workers.judge.engine import JudgeSetup
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.engine import CPU_BLOCK, RolloutSetup
from rlvlm.workers.runtime.slots import Demand
from rlvlm.workers.runtime.supervisor import Role
from rlvlm.workers.runtime.survey import Cluster
from rlvlm.workers.training.client import TrainingClient
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.megatron.families import check_supported
from rlvlm.workers.training.sharing_check import require_splittable
from rlvlm.workers.training.teacher import TeacherClient

REFERENCE_FIELD = "ref_log_probs"


def check_actor(s: Settings, spec: ModelSpec, trains: bool = True) -> None:
    """Refuses what the actor's settings can't do with this model. It needs no cluster."""
    if s.actor.engine == "megatron":
        check_supported(spec, s.actor, s.longest_sequence)
    if trains:
        require_splittable(spec, s.actor.context_parallel)
        if s.actor.replay_routing:
            find_routers(spec.skeleton)


def role_table(
    s: Settings,
    spec: ModelSpec,
    media: Mapping[str, int],
    cluster: Cluster,
    trains: bool = True,
    samples: bool = True,
    judges: Mapping[str, JudgeSettings] | None = None,
    loss_sources: Sources | None = None,
) -> list[Role]:
    """`media` has the most images and videos in one sequence."""
    if not trains:  # Then the actor only reads the weights.
        s = replace(s, actor=replace(s.actor, replay_routing=False, context_parallel=1))
    dtype, longest = cluster.hardware.compute_dtype(s.model.dtype), s.longest_sequence
    training = TrainingSetup(s.model, s.actor, s.algorithm, dtype, 1.0, longest)
    training = replace(training, max_tokens=s.longest_trained, seed=s.trainer.seed, trains=trains)
    training = replace(training, stop=s.rollout.stop_strings, sources=loss_sources or {})
    if not s.algorithm.supervised:  # It is trained on the distribution that was sampled.
        training = replace(
            training, temperature=s.rollout.temperature, truncation=s.rollout.truncation
        )
    key = "actor.shard_size" if s.actor.shard_size else "actor.tensor_parallel"
    together = s.actor.shard_size or s.actor.tensor_parallel
    ranks = Demand(s.actor.workers, 1, together, s.actor.fewest_workers, key)
    actor = Role("actor", TrainingClient, s.actor.engine, training, ranks, stateful=True)

    table = [_rollout_role(s, spec, media, cluster, dtype), actor] if samples else [actor]
    if trains and (s.reference.workers or needs_reference(s.algorithm)):
        reference = reference_role(s, actor)
        table = [*(role for role in table if role.name != reference.name), reference]
    if trains and s.teacher.path:
        table.append(_teacher_role(s, spec, training))
    served = (judges or {}).items() if samples else ()
    return table + [_judge_role(name, judge, s, cluster) for name, judge in served]


def reference_role(s: Settings, actor: Role) -> Role:
    """With LoRA it is the actor's own role, since the actor as it began is the reference."""
    fills = (REFERENCE_FIELD, "reference")
    if s.model.lora.rank:
        return replace(actor, fills=fills)
    frozen = replace(actor.setup, trains=False)
    size = replace(actor.demand, workers=s.reference.workers or s.actor.workers)
    return Role("reference", TrainingClient, s.actor.engine, frozen, size, fills=fills)


def _rollout_role(
    s: Settings, spec: ModelSpec, media: Mapping[str, int], cluster: Cluster, dtype: torch.dtype
) -> Role:
    engine = cluster.hardware.rollout_engine(s.rollout.engine)
    shares_gpus = cluster.shares_gpus(s.cluster)
    setup = RolloutSetup(s.model, s.rollout, dtype, s.longest_sequence, dict(media), shares_gpus)
    setup = replace(setup, multi_turn=s.env.is_used, keeps_routes=s.actor.replay_routing)
    frozen = s.model.freeze_vision and spec.adapter.tested and bool(spec.adapter.modalities())
    setup = replace(setup, runs_ahead=s.trainer.max_staleness > 0, keeps_features=frozen)
    group = s.data.max_prompt_tokens + s.rollout.n * (s.longest_trained + CPU_BLOCK)
    setup.open_tokens = (1 + s.trainer.max_staleness) * s.trainer.prompts_per_step * group
    _check_rollout(engine, setup, spec, cluster.hardware.device)
    replicas = Demand(s.rollout.workers, s.rollout.tensor_parallel, key="rollout.tensor_parallel")
    role = Role("rollout", RolloutClient, engine, setup, replicas, weights_from="actor")
    return replace(role, starts_alone=True)  # vLLM sizes its cache by the free memory.


def _teacher_role(s: Settings, spec: ModelSpec, student: TrainingSetup) -> Role:
    """It runs on FSDP, which takes any family. Only its own context limits its prompts."""
    kept = ("share_prefix", "micro_batch_tokens", "context_parallel")
    sharding = ActorSettings(**{name: getattr(s.actor, name) for name in kept})
    setup = replace(student, model=s.teacher.model(s.model), actor=sharding, trains=False)
    setup = replace(setup, longest=2**31)
    if spec.processor is not None:  # `rlvlm plan` reads only the configs.
        setup = replace(setup, ends=spec.ends_shared_with(ModelSpec(setup.model)))
    ranks = Demand(s.teacher.workers or s.actor.workers, multiple=sharding.fewest_workers)
    return Role(
        "teacher", TeacherClient, "fsdp", setup, ranks, fills=("teacher_log_probs", "teacher")
    )


def _judge_role(name: str, judge: JudgeSettings, s: Settings, cluster: Cluster) -> Role:
    hardware, key = cluster.hardware, f"reward.kwargs.{name}.tensor_parallel"
    engine, size = hardware.rollout_engine(s.rollout.engine), judge.tensor_parallel
    require(key, size, size == 1 or engine == "vllm", "1, unless rollout=vllm")
    dtype, on_cpu = hardware.compute_dtype(s.model.dtype), hardware.device == "cpu"
    setup = JudgeSetup(judge, dtype, on_cpu, s.model.trust_remote_code)
    return Role(name, JudgeClient, engine, setup, Demand(1, size, key=key, apart=True))


def _check_rollout(engine: str, setup: RolloutSetup, spec: ModelSpec, device: str) -> None:
    size = setup.rollout.tensor_parallel
    if engine != "vllm":
        require("rollout.tensor_parallel", size, size == 1, "1, unless rollout=vllm")
        return
    used = {kind: most for kind, most in setup.media_limits.items() if most}
    if obstacle := spec.adapter.vllm_obstacle(used, device, setup.dtype):
        raise UserError(f"vLLM can't run this: {obstacle}. Use rollout=transformers, which can.")
    heads = getattr(spec.config.get_text_config(), "num_attention_heads", size)
    require("rollout.tensor_parallel", size, heads % size == 0, f"a divisor of {heads} heads")
