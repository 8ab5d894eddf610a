"""What a run needs: the training roles from dry runs, and the rollout by arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rlvlm.algorithm.parts import needs_reference
from rlvlm.errors import UserError
from rlvlm.models.forward.routing import route_bytes
from rlvlm.models.forward.sharing.attention import NotShareable
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import feature_width
from rlvlm.rewards.judge_settings import judges_among
from rlvlm.rewards.loading import JUDGE, list_rewards
from rlvlm.settings import Settings
from rlvlm.trainer.planning.dry_run import Load, Usage, dry_run
from rlvlm.trainer.planning.episodes import Play
from rlvlm.workers.rollout.engine import RolloutSetup
from rlvlm.workers.rollout.sizes import RolloutSizes, kept_by_vllm
from rlvlm.workers.runtime.hardware import Hardware
from rlvlm.workers.runtime.slots import on_gpus, sized
from rlvlm.workers.runtime.supervisor import Role
from rlvlm.workers.runtime.survey import Cluster
from rlvlm.workers.sync.kept import SyncPlan
from rlvlm.workers.table import role_table
from rlvlm.workers.training.client import ENGINES
from rlvlm.workers.training.sharing_check import require_splittable

GIB = 2**30
#: The share of a GPU that is left for fragmentation and uneven routing.
SPARE = 0.1
# What a dry run can't see. These are allowances, and were not measured.
PROCESS_GPU = 1.5 * GIB  # Each process's CUDA context and NCCL buffers.
PROCESS_HOST = 3 * GIB
ROLLOUT_WORKSPACE = 4 * GIB  # vLLM's context, activations, sampler and CUDA graphs.
ROUTE_COPIES = 3  # In the episodes, in the batch, and in its parts for the ranks.


@dataclass
class Estimate:
    """Bytes on the fullest GPU, or the fullest node."""

    gpu: float
    workers: dict[str, int]
    rollout: RolloutSizes
    #: The stage with the highest peak, for each training role.
    usage: dict[str, Usage]
    #: By phase of the run, and then by use.
    phases: dict[str, dict[str, float]] = field(default_factory=dict)
    #: By phase, for a step in which no sequence ends early, over all GPUs.
    flop: dict[str, float] = field(default_factory=dict)
    kv_tokens: int = 0
    host: float = 0
    #: Why it doesn't fit, by `placement`, `cache` or a phase.
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def outside_share(self) -> float:
        """What vLLM may take beyond its share: its own context, and a sync's bucket."""
        return PROCESS_GPU + self.usage["actor"].largest_bucket


class Estimator:
    """It keeps its dry runs, since a change of settings often leaves one role as it was."""

    def __init__(self, spec: ModelSpec, announce: Callable[[str], None]) -> None:
        self.spec, self.announce = spec, announce
        self._done: dict[str, Usage] = {}

    def __call__(self, s: Settings) -> Estimate:
        cluster = Cluster(True, Hardware("cuda", bf16=True, vllm=True))
        is_scored = s.reward.functions or s.env.makes_prompts
        samples = not s.algorithm.supervised or bool(
            s.data.val and s.trainer.val_every and is_scored
        )
        rewards = list_rewards(s.reward, None) if JUDGE in s.reward.functions else []
        judges = judges_among(rewards, s.reward.kwargs)
        served = {name: judge for name, judge in judges.items() if judge.path}
        roles = role_table(s, self.spec, {}, cluster, True, samples, served)
        table = {role.name: role for role in roles}
        nodes = {str(node): s.plan.gpus for node in range(s.plan.nodes)}
        demands = {name: role.demand for name, role in table.items()}
        demands = sized(demands, s.cluster.placement, list(nodes.values()))
        workers = {
            name: demand.workers or 0 for name, demand in demands.items() if not demand.apart
        }
        rollout, together = table.pop("rollout", None), cluster.shares_gpus(s.cluster)
        gpu = s.plan.gpu_gib * GIB
        sizes = RolloutSizes.of(self.spec, rollout.setup, gpu) if rollout else RolloutSizes()
        if rollout and rollout.engine != "vllm":  # It has any n-gram table on its GPU.
            sizes = replace(sizes, weights=sizes.weights + sizes.tables, tables=0)
        found = Estimate(gpu, workers, sizes, {})
        try:
            on_gpus(demands, s.cluster.placement, nodes)
        except UserError as error:
            found.problems["placement"] = str(error)
        for name, role in ((name, role) for name, role in table.items() if name in workers):
            stages = self._stages(role, workers[name], s)
            found.usage[name] = max(stages, key=lambda usage: usage.peak)
            if role.stateful:
                found.flop = _step_flop(stages, s)
        _add_training(found, together)
        if rollout:
            longest = min(s.longest_sequence, self.spec.context_length)
            _add_rollout(found, rollout.setup, rollout.engine == "vllm", longest)
        kept = _kept_bytes(self.spec, rollout, found.usage["actor"].sync_plan) if rollout else 0
        _add_host(found, s, self.spec, together, kept)
        if s.actor.replay_routing:
            found.host += route_bytes(self.spec.skeleton) * _routed_tokens(found, s)
        return found

    def _stages(self, role: Role, ranks: int, s: Settings) -> list[Usage]:
        """Each pipeline stage's first rank. Those in the middle are taken to be like the second."""
        count, setup = role.setup.actor.pipeline_parallel, role.setup
        shares = ranks // count // setup.actor.tensor_parallel // setup.actor.context_parallel
        shares *= s.algorithm.mini_batches if setup.trains else 1
        prompt = min(s.data.max_prompt_tokens, self.spec.context_length - s.rollout.max_tokens)
        groups = math.ceil(s.trainer.prompts_per_step / shares)
        longest = min(
            s.longest_trained, max(self.spec.context_length - prompt, s.rollout.max_tokens)
        )
        load = Load(groups, max(prompt, 1), episodes(s), longest, not s.rollout.ignore_eos)
        if s.env.is_used:
            load = replace(load, play=_play(s, longest))
        stages = [stage if stage == count - 1 else min(stage, 1) for stage in range(count)]
        given = (ranks, load, s.rollout.bucket_mb * 2**20)
        return [self._dry_run(role, stage * ranks // count, *given) for stage in stages]

    def _dry_run(self, role: Role, rank: int, ranks: int, load: Load, bucket: int) -> Usage:
        engine, setup = ENGINES[role.engine], role.setup
        if (key := repr((setup, rank, ranks, load, bucket))) not in self._done:
            self.announce(f"Running {role.name} rank {rank} of {ranks} on a fake GPU.")
            try:
                self._done[key] = dry_run(engine, setup, rank, ranks, load, bucket)
            except NotShareable as error:  # As an untested family's start-up comparison would find.
                require_splittable(self.spec, setup.actor.context_parallel, str(error))
                plain = replace(setup, actor=replace(setup.actor, share_prefix=False))
                self._done[key] = dry_run(engine, plain, rank, ranks, load, bucket)
            except (RuntimeError, TypeError, ValueError, LookupError) as error:
                if self.spec.adapter.tested:
                    raise
                family = f"{self.spec.config.model_type}, an untested family,"
                raise UserError(f"{family} can't run on fake tensors: {error!r}") from error
        return self._done[key]


def _add_training(found: Estimate, together: bool) -> None:
    """Roles that share the GPUs take turns, but each keeps its process there."""
    actor, phases = found.usage["actor"], found.phases
    loading = {name: float(usage.loading) for name, usage in found.usage.items()}
    phases["loading"] = loading if together else {"tensors": max(loading.values())}
    for name, usage in found.usage.items():
        state = {part: getattr(usage, part) for part in ("weights", "gradients", "optimizer")}
        phases[name] = state | {"activations and buffers": usage.peak - usage.state}
    # Two buckets are lent at a time, and the rollout copies one.
    phases["sync"] = {"actor": actor.weights, "buckets": actor.exporting + 3 * actor.largest_bucket}
    beside = {"rollout": found.rollout.weights} if together else {"optimizer": actor.optimizer}
    phases["sync"].update(beside)
    for name, parts in phases.items():
        parts["CUDA and NCCL"] = PROCESS_GPU * (len(found.workers) if together else 1)
        if (need := sum(parts.values())) > (1 - SPARE) * found.gpu:
            found.problems[name] = (
                f"The {name} phase needs {need / GIB:.1f} GiB, which leaves less than "
                f"{SPARE:.0%} of {found.gpu / GIB:g} GiB."
            )


def _add_rollout(found: Estimate, setup: RolloutSetup, is_vllm: bool, longest: int) -> None:
    sizes, options = found.rollout, setup.rollout.engine_kwargs
    others = PROCESS_GPU * (len(found.workers) - 1) * setup.shares_gpu
    if is_vllm:
        room = options.get("gpu_memory_utilization", setup.gpu_memory_share) * found.gpu
        least = max(longest, math.ceil(sizes.recurrent / sizes.token))
    else:  # It samples a group at a time.
        room, least = (1 - SPARE) * found.gpu - others, longest * setup.rollout.n
    cache = max(options.get("kv_cache_memory_bytes") or room - sizes.weights - ROLLOUT_WORKSPACE, 0)
    parts = {"weights": sizes.weights, "cache": cache, "workspace": ROLLOUT_WORKSPACE}
    found.phases["rollout"] = parts | {"CUDA and NCCL": others}
    found.kv_tokens = int(cache // sizes.token)
    if found.kv_tokens < least:
        held = f"room for {found.kv_tokens:,} tokens, and needs {least:,}"
        found.problems["cache"] = f"The rollout's cache has {held}."
    elif sum(parts.values()) + others + found.outside_share > found.gpu:
        found.problems["rollout"] = "vLLM's share leaves too little of the GPU for the rest."


def _play(s: Settings, limit: int) -> Play:
    return Play(s.env, s.rollout.max_tokens, s.plan.observation_tokens, limit)


def episodes(s: Settings) -> int:
    return 1 if s.algorithm.supervised else s.rollout.n


def _step_flop(stages: list[Usage], s: Settings) -> dict[str, float]:
    scale = s.trainer.prompts_per_step * episodes(s)
    scale *= s.actor.tensor_parallel * s.actor.context_parallel
    forward = scale * sum(usage.forward_flop for usage in stages)
    update = s.algorithm.epochs * (forward + scale * sum(usage.backward_flop for usage in stages))
    update += forward if s.algorithm.epochs * s.algorithm.mini_batches > 1 else 0
    return {
        "rollout": 0 if s.algorithm.supervised else forward,
        "reference": forward if needs_reference(s.algorithm) else 0,
        "update": update,
    }


def _kept_bytes(spec: ModelSpec, rollout: Role, plan: SyncPlan) -> float:
    """The frozen weights that each of a replica's GPUs keeps on the host."""
    setup: RolloutSetup = rollout.setup
    names = kept_by_vllm(spec, plan, setup.shares_gpu) if rollout.engine == "vllm" else plan.adapted
    count = sum(
        weight.numel() for name, weight in spec.skeleton.named_parameters() if name in names
    )
    return count * setup.dtype.itemsize / setup.rollout.tensor_parallel


def _add_host(found: Estimate, s: Settings, spec: ModelSpec, together: bool, kept: float) -> None:
    """A checkpoint passes through the host, and a node may hold the pixels of all open steps."""
    actor = found.usage["actor"]
    each = dict.fromkeys(found.workers, float(PROCESS_HOST))
    each["actor"] += actor.weights + actor.optimizer
    for name, usage in found.usage.items() if together else ():
        each[name] += usage.offloaded
    if "rollout" in each:  # torch pins a table in one block, whose size is a power of two.
        tables = found.rollout.tables
        each["rollout"] += kept + (tables and 2 ** math.ceil(math.log2(tables)))
    if "rollout" in each and s.env.is_used and actor.pixels:
        each["rollout"] += s.rollout.feature_cache_gib * GIB
    per_gpu = sum(each.values()) if together else max(each.values())
    features = 0
    if s.model.freeze_vision and actor.pixels and not s.algorithm.supervised:
        observed = (
            _play(s, s.longest_trained).images * s.plan.observation_tokens if s.env.is_used else 0
        )
        tokens = s.data.max_prompt_tokens + episodes(s) * observed
        features = 2 * feature_width(spec.config) * tokens
    # One step's rows are prepared ahead, but their episodes have not been played.
    steps = (1 if s.env.is_used else 2) + s.trainer.max_staleness
    pixels = steps * s.trainer.prompts_per_step * (actor.pixels + features)
    found.host = s.plan.gpus * per_gpu + PROCESS_HOST + pixels


def _routed_tokens(found: Estimate, s: Settings) -> float:
    """The driver holds the routes of a step, and each replica those of its cache."""
    step = s.trainer.prompts_per_step * (s.data.max_prompt_tokens + episodes(s) * s.longest_trained)
    replicas = min(found.workers["rollout"], math.ceil(s.plan.gpus / s.rollout.tensor_parallel))
    return ROUTE_COPIES * step + replicas * found.kv_tokens
