"""The typed schema of all settings. Each `#:` comment is that key's entry in the manual."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from rlvlm.errors import UserError, require
from rlvlm.redaction import remember_secrets
from rlvlm.settings import limits
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.settings.data import DataSettings
from rlvlm.settings.env import OBSERVATION_TOKENS, EnvSettings
from rlvlm.settings.limits import (
    Count,
    Limit,
    Natural,
    NonNegative,
    OptionalCount,
    at_least,
    one_of,
)
from rlvlm.settings.reward import RewardSettings

# vLLM would raise a smaller temperature to 0.01 by itself.
TEMPERATURE = Limit(lambda value: value == 0 or 0.01 <= value <= 2, "0, or from 0.01 to 2")
TRACKER = one_of("tensorboard", "wandb", "mlflow")
STOP = Limit(lambda text: isinstance(text, str) and text != "", "a list of texts, none empty")


class Truncation(NamedTuple):
    """Which tokens may be sampled. The limits apply in this order, as in vLLM."""

    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


NO_TRUNCATION = Truncation()


@dataclass
class LoraSettings:
    #: The adapters' rank. 0 trains the weights themselves.
    rank: Natural = 0
    #: Updates are scaled by alpha / rank. Null is twice the rank.
    alpha: Annotated[float | None, limits.POSITIVE] = None
    #: Ends of the names of the linear layers to adapt, such as `q_proj`. Null is all of them.
    targets: list[str] | None = None


@dataclass
class ModelSettings:
    #: A Hub id or a local folder, of a model or of a peft adapter.
    path: str | None = None
    #: The compute dtype: `bfloat16`, `float32`, or `auto` for bf16 where the hardware has it.
    dtype: Annotated[str, one_of("auto", "bfloat16", "float32")] = "auto"
    #: Keyword arguments for the processor, such as `max_pixels`.
    processor: dict[str, Any] = field(default_factory=dict)
    #: Leave the tower and its projectors untrained, and without adapters.
    freeze_vision: bool = False
    #: Leave Qwen4's n-gram tables untrained, so that no checkpoint or later sync holds them.
    freeze_ngrams: bool = True
    #: Run Python code that comes with the model.
    trust_remote_code: bool = False
    lora: LoraSettings = field(default_factory=LoraSettings)
    #: A Jinja file, or its text, that replaces the chat template. It is saved with `model/`.
    chat_template: str | None = None
    #: A Hub model's branch, tag or commit. A run records the commit, and resumes with it.
    revision: str | None = None
    #: The same, for an adapter's base model. Null is the one that the adapter names.
    base_revision: str | None = None

    def validate(self) -> None:
        if not self.path:
            raise UserError("model.path is not set. Give a Hub id or a folder, or a recipe=NAME.")
        lora = self.lora
        if not lora.rank and (lora.alpha is not None or lora.targets is not None):
            raise UserError("model.lora.alpha and model.lora.targets need model.lora.rank above 0.")
        if lora.rank and not self.freeze_ngrams:
            raise UserError(
                "LoRA trains no n-gram table. Unset model.freeze_ngrams, or model.lora."
            )

    def read_chat_template(self) -> None:
        """Puts the file's text in its name's place, so workers and checkpoints need no file."""
        if (name := self.chat_template) and "{{" not in name and "{%" not in name:
            try:
                self.chat_template = Path(name).expanduser().read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise UserError(f"model.chat_template={name} can't be read: {error}") from None
            require("model.chat_template", name, "{{" in self.chat_template, "a Jinja template")


@dataclass
class Sampling:
    #: Completions per prompt.
    n: Count = 1
    #: The sampling temperature. Only validation may use 0, which is greedy.
    temperature: Annotated[float, TEMPERATURE] = 0.0
    #: Sample from the likeliest tokens that hold this much probability.
    top_p: Annotated[float, limits.SHARE] = 1.0
    #: Sample from this many of the likeliest tokens. 0 is all.
    top_k: Natural = 0
    #: The longest completion or turn, in tokens. Validation's null is training's limit.
    max_tokens: Annotated[int | None, at_least(1)] = None
    #: Always sample `max_tokens` tokens, for benchmarks.
    ignore_eos: bool = False
    #: Sample from the tokens that are at least this share as likely as the likeliest.
    min_p: Annotated[float, limits.FRACTION] = 0.0
    #: Strings that end a turn. They are kept and trained. Validation's null is training's.
    stop: Annotated[list[str] | None, STOP] = None

    @property
    def truncation(self) -> Truncation:
        return Truncation(self.min_p, self.top_k, self.top_p)

    @property
    def stop_strings(self) -> list[str]:
        """A command line can't well hold a line break, so a backslash and an n match one too."""
        given = self.stop or []
        return list(dict.fromkeys([*given, *(text.replace("\\n", "\n") for text in given)]))


@dataclass
class RolloutSettings(Sampling):
    n: Count = 8
    temperature: Annotated[float, TEMPERATURE] = 1.0
    max_tokens: Annotated[int, at_least(1)] = 1024
    #: Set by `rollout=auto|vllm|transformers`.
    engine: Annotated[str, one_of("auto", "vllm", "transformers")] = "auto"
    #: Replicas of the engine. Null fills the GPUs, or is 1 on CPU.
    workers: OptionalCount = None
    #: The GPUs of each vLLM replica, all on one node.
    tensor_parallel: Count = 1
    #: vLLM's share of each GPU's memory. Null is 0.7 when colocated, and 0.9 when split.
    gpu_memory_share: Annotated[float | None, limits.SHARE] = None
    #: Passed to vLLM's `LLM`, or to transformers' `from_pretrained`. Both engines take
    #: `max_num_seqs` and `kv_cache_memory_bytes`, which bound their batches.
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    #: The size of the pieces in which new weights arrive, in MiB, and at most 32 on a CPU.
    #: A larger tensor travels alone.
    bucket_mb: Count = 256
    #: The host memory for each GPU of a replica, in GiB, that holds its episodes' image features.
    #: An image that is no longer there goes through the tower again.
    feature_cache_gib: Annotated[float, limits.POSITIVE] = 4.0
    val: Sampling = field(default_factory=Sampling)

    @property
    def train_sampling(self) -> Sampling:
        return Sampling(**{key.name: getattr(self, key.name) for key in fields(Sampling)})

    @property
    def val_sampling(self) -> Sampling:
        stop = self.stop if self.val.stop is None else self.val.stop
        return replace(self.val, max_tokens=self.val.max_tokens or self.max_tokens, stop=stop)

    @property
    def longest_completion(self) -> int:
        return max(self.max_tokens, self.val.max_tokens or 0)

    def validate(self) -> None:
        differ = "above 0, or a prompt's completions would all be the same"
        require("rollout.temperature", self.temperature, self.temperature > 0, differ)
        greedy = "1, or rollout.val.temperature=0 would repeat one greedy completion"
        require("rollout.val.n", self.val.n, self.val.n == 1 or self.val.temperature > 0, greedy)


@dataclass
class ActorSettings:
    #: Set by `actor=fsdp|megatron`.
    engine: Annotated[str, one_of("fsdp", "megatron")] = "fsdp"
    #: Ranks. Null fills the GPUs, or on CPU is the fewest that the parallel sizes allow.
    workers: OptionalCount = None
    #: AdamW's peak learning rate.
    lr: Annotated[float, at_least(0), limits.FINITE] = 1e-6
    #: The same for the tower and its projectors, on the same schedule. Null is `actor.lr`.
    vision_lr: Annotated[float | None, at_least(0), limits.FINITE] = None
    #: After the warm-up: `constant`, `linear` or `cosine`. The last two fall towards 0.
    lr_schedule: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    #: Steps over which the learning rate rises to its peak.
    warmup_steps: Natural = 0
    #: AdamW's decay rates.
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    #: AdamW's weight decay.
    weight_decay: Annotated[float, at_least(0), limits.FINITE] = 0.0
    #: Gradients are clipped to this norm. 0 is no clipping.
    max_grad_norm: Annotated[float, at_least(0), limits.FINITE] = 1.0
    #: Run the tower and the prompt once per group. False gives plain sequences, which with
    #: `context_parallel` are still packed end to end.
    share_prefix: bool = True
    #: The most tokens in one forward pass of a rank. A longer sequence runs alone.
    micro_batch_tokens: Count = 8192
    #: Recompute each layer in the backward pass, to save memory.
    gradient_checkpointing: bool = True
    #: FSDP, in bf16 on GPUs: compile the layers with `torch.compile`, in the first step.
    compile: bool = False
    #: FSDP: so many ranks on one node share a copy of the model. Null is all, across nodes.
    shard_size: OptionalCount = None
    #: Megatron: ranks that split each layer, and its tokens (sequence parallelism).
    tensor_parallel: Count = 1
    #: Megatron: stages that split the layers between them.
    pipeline_parallel: Count = 1
    #: Megatron: ranks that split the experts between them.
    expert_parallel: Count = 1
    #: FSDP: ranks that split each sequence and its pictures. The reference and teacher follow.
    context_parallel: Count = 1
    #: A MoE actor sends each token to the experts that the rollout chose for it.
    replay_routing: bool = False

    @property
    def fewest_workers(self) -> int:
        split = self.pipeline_parallel * math.lcm(self.tensor_parallel, self.expert_parallel)
        return math.lcm(self.shard_size or split, self.context_parallel)

    def validate(self) -> None:
        for name in ("tensor_parallel", "pipeline_parallel", "expert_parallel"):
            if (size := getattr(self, name)) > 1 and self.engine != "megatron":
                raise UserError(f"actor.{name}={size} needs actor=megatron, not {self.engine}.")
        splits = self.context_parallel > 1
        only_fsdp = {"shard_size": self.shard_size, "compile": self.compile}
        for name, used in (only_fsdp | {"context_parallel": splits}).items():
            if used and self.engine != "fsdp":
                raise UserError(f"actor.{name} needs actor=fsdp, not actor={self.engine}.")
        whole = "false with actor.context_parallel, whose exchanges would break each layer's graph"
        require("actor.compile", "true", not (self.compile and splits), whole)
        rates = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require("actor.betas", self.betas, rates, "two numbers from 0 to below 1")


@dataclass
class ReferenceSettings:
    #: Ranks. Null is `actor.workers`. In a loop of your own, a number also starts the reference.
    workers: OptionalCount = None


@dataclass
class TeacherSettings:
    #: A model to distil, with the student's tokenizer: a Hub id or a local folder.
    path: str | None = None
    #: A Hub model's branch, tag or commit. A run records the commit, and resumes with it.
    revision: str | None = None
    #: Keyword arguments for its own processor, such as `max_pixels`.
    processor: dict[str, Any] = field(default_factory=dict)
    #: Ranks, which shard it with FSDP. Null is `actor.workers`.
    workers: OptionalCount = None

    def model(self, student: ModelSettings) -> ModelSettings:
        return ModelSettings(
            self.path,
            processor=self.processor,
            trust_remote_code=student.trust_remote_code,
            chat_template=student.chat_template,
            revision=self.revision,
        )

    def validate(self) -> None:
        for name in ("revision", "processor", "workers"):
            if getattr(self, name) and not self.path:
                raise UserError(f"teacher.{name} needs teacher.path.")


@dataclass
class ClusterSettings:
    #: `colocated`: the roles share the same GPUs. `split`: each worker has its own.
    placement: Annotated[str, one_of("colocated", "split")] = "colocated"
    #: How weights reach the rollout: `ipc`, `nccl`, `host`, or `auto` to follow the placement.
    sync: Annotated[str, one_of("auto", "ipc", "nccl", "host")] = "auto"
    #: A worker that takes longer over one call counts as hung.
    timeout_s: Annotated[float, Limit(lambda seconds: 0 < seconds <= 1e6, "up to 1e6")] = 3600.0
    #: Give up when workers that are starting neither read, write nor allocate for this long.
    start_timeout_s: Annotated[float, limits.POSITIVE] = 300.0
    #: How long to wait for GPUs that other jobs hold, or for a lost node's replacement.
    wait_s: NonNegative = 300.0
    #: Stop after this many recoveries from lost workers with no new step between them, or
    #: when one group has been played again this often because its environments' host was lost.
    max_restarts: Natural = 3

    def validate(self) -> None:
        needed = {"ipc": "colocated", "nccl": "split"}.get(self.sync, self.placement)
        if needed != self.placement:
            raise UserError(f"cluster.sync={self.sync} needs cluster.placement={needed}.")


@dataclass
class TrainerSettings:
    #: Rollouts to train on. Set this or `epochs`; with neither, a run is one epoch.
    steps: OptionalCount = None
    #: Passes over the training rows.
    epochs: OptionalCount = None
    #: Prompts in each rollout.
    prompts_per_step: Count = 128
    #: Seeds the data order, the sampling and new adapters.
    seed: int = 0
    #: Where the run is written, and resumed from. Null is a folder under `runs/`.
    output_dir: str | None = None
    #: An `s3://`, `gs://` or other fsspec address, or a path, that keeps a copy of the run's
    #: folder. The same command resumes from it, on any machine.
    storage: str | None = None
    #: When a run ends and its last upload keeps failing, it gives up after this long.
    storage_wait_s: NonNegative = 600.0
    #: Save a checkpoint every so many steps, and at the end. 0 saves one only to stop early.
    save_every: Natural = 20
    #: Older checkpoints are deleted once a new one is whole. Null keeps all.
    keep_checkpoints: OptionalCount = 2
    #: Sampling runs up to so many updates ahead of training, in `split` placement. 0 is on-policy.
    max_staleness: Natural = 0
    #: Any of `tensorboard`, `wandb` and `mlflow`.
    trackers: Annotated[list[str], TRACKER] = field(default_factory=list)
    #: Functions, as `file.py:name` or `module:name`. Each is called with the session and the
    #: metrics, after every step and validation.
    callbacks: list[str] = field(default_factory=list)
    #: Write a torch profiler trace of this step, for the first worker of each group.
    profile_step: OptionalCount = None
    #: Validate before training, every so many steps, and at the end. 0 is never.
    val_every: Natural = 20
    #: A validation metric, such as `val/reward`. The model with its highest value is kept in
    #: `best/`; for `val/loss`, or with a minus sign before the name, that with its lowest.
    best: str | None = None
    #: Stop when `mismatch/mean_abs` passes this. `auto` follows the dtype; null is never.
    max_mismatch: Any = "auto"
    #: Stop after this many updates in a row with a non-finite loss or gradient.
    max_skipped_updates: Count = 3
    #: Save and stop when more than this share of three steps' completions is unscored.
    max_unscored: Annotated[float, limits.FRACTION] = 0.25

    def validate(self) -> None:
        if self.steps and self.epochs:
            both = f"trainer.steps={self.steps} and trainer.epochs={self.epochs}"
            raise UserError(f"{both} both set the length of the run. Set one of them to null.")
        validates = "null, since trainer.val_every=0 never validates"
        require("trainer.best", self.best, self.best is None or self.val_every > 0, validates)
        limit = self.max_mismatch
        valid = limit in ("auto", None) or (type(limit) in (int, float) and limit > 0)
        require("trainer.max_mismatch", limit, valid, "auto, null (never stop) or above 0")


@dataclass
class CheckSettings:
    #: Whether `rlvlm check` also starts the workers and compares their log-probs.
    engines: bool = True
    #: Seconds that `train` spends tokenising rows ahead of time, to find long ones early.
    scan_s: NonNegative = 20.0


@dataclass
class EvalSettings:
    #: The reward part that says what is correct. Null is one called `accuracy`, or else the total.
    part: str | None = None
    #: A completion is correct if that part reaches this.
    threshold: float = 1.0


@dataclass
class PlaySettings:
    #: The row that `rlvlm play` plays, from 0, as in `rollouts/` and `validation/`.
    row: Natural = 0
    #: A line's `group_seed` there, to get the same problem. Null gives a training row a new one.
    seed: Annotated[int | None, at_least(0)] = None
    #: Where that row is: `train` or `val`, each with its own sampling. Null is `train`, unless only
    #: `data.val` is set.
    data: Annotated[str | None, one_of("train", "val")] = None


@dataclass
class PlanSettings:
    #: The machines that `rlvlm plan` plans for.
    nodes: Count = 1
    #: The GPUs of each one.
    gpus: Count = 8
    #: Each GPU's memory in GiB, which is `nvidia-smi`'s figure in MiB over 1,024.
    gpu_gib: Annotated[float, limits.POSITIVE] = 79.0
    #: The tokens of an episode's observation, which is taken to be an image.
    observation_tokens: Count = OBSERVATION_TOKENS


@dataclass
class Settings:
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    reward: RewardSettings = field(default_factory=RewardSettings)
    env: EnvSettings = field(default_factory=EnvSettings)
    algorithm: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    actor: ActorSettings = field(default_factory=ActorSettings)
    reference: ReferenceSettings = field(default_factory=ReferenceSettings)
    teacher: TeacherSettings = field(default_factory=TeacherSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    check: CheckSettings = field(default_factory=CheckSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    play: PlaySettings = field(default_factory=PlaySettings)
    plan: PlanSettings = field(default_factory=PlanSettings)

    @property
    def longest_sequence(self) -> int:
        return self.data.max_prompt_tokens + self.episode_tokens(self.rollout.longest_completion)

    @property
    def longest_trained(self) -> int:
        """The most tokens after a prompt, in training."""
        return self.episode_tokens(self.rollout.max_tokens)

    def episode_tokens(self, per_turn: int) -> int:
        if not self.env.is_used:
            return per_turn
        return self.env.max_tokens or self.env.max_turns * (per_turn + OBSERVATION_TOKENS)

    def validate(self) -> None:
        remember_secrets(asdict(self))
        limits.check_limits(self)
        groups = (self.rollout, self.algorithm, self.actor, self.trainer, self.data, self.reward)
        for group in (*groups, self.model, self.cluster, self.env, self.teacher):
            group.validate()
        sizes = "actor.tensor_parallel, actor.pipeline_parallel and actor.expert_parallel"
        if self.actor.engine == "fsdp":
            keys = ("shard_size", "context_parallel")
            sizes = " and ".join(f"actor.{k}" for k in keys if (getattr(self.actor, k) or 1) > 1)
        fit = f"a multiple of {(fewest := self.actor.fewest_workers)}, to fit {sizes}"
        for name, count in (("actor", self.actor.workers), ("reference", self.reference.workers)):
            require(f"{name}.workers", count, (count or 0) % fewest == 0, fit)
        count, split = self.teacher.workers, self.actor.context_parallel
        fit = f"a multiple of actor.context_parallel={split}"
        require("teacher.workers", count, (count or 0) % split == 0, fit)
        self._refuse_contradictions()
        self._refuse_unfit_method()

    def _refuse_unfit_method(self) -> None:
        algorithm, n, teacher = self.algorithm, self.rollout.n, self.teacher.path
        if algorithm.supervised:
            for key, value in (
                ("teacher.path", teacher),
                ("trainer.max_staleness", self.trainer.max_staleness),
                ("algorithm.dynamic_sampling_rounds", algorithm.dynamic_sampling_rounds),
                ("data.drop_solved_after", self.data.drop_solved_after),
                ("actor.replay_routing", self.actor.replay_routing),
            ):
                require(key, value, not value, "left unset, since algorithm=sft samples nothing")
        elif algorithm.uses_rewards:
            why = "2 or more, because GRPO compares the completions of one prompt"
            require("rollout.n", n, n > 1, why)
        elif not teacher:
            raise UserError("teacher.path is not set, and algorithm=distill learns only from it.")
        coefficient, unused = algorithm.distill_coef, "1, since teacher.path is not set"
        require("algorithm.distill_coef", coefficient, bool(teacher) or coefficient == 1, unused)

    def _refuse_contradictions(self) -> None:
        algorithm, rollout, trainer = self.algorithm, self.rollout, self.trainer
        count, prompts = algorithm.mini_batches, trainer.prompts_per_step
        most = f"at most trainer.prompts_per_step={prompts}, since groups stay whole"
        require("algorithm.mini_batches", count, count <= prompts, most)
        corrected = algorithm.rollout_correction != "none"
        if self.actor.vision_lr is not None:
            frozen = "null, since model.freeze_vision=true leaves the tower untrained"
            require("actor.vision_lr", self.actor.vision_lr, not self.model.freeze_vision, frozen)
        if ahead := trainer.max_staleness:
            apart = "0, unless cluster.placement=split lets the rollout run during the update"
            require("trainer.max_staleness", ahead, self.cluster.placement == "split", apart)
            stale = (
                f"token or sequence, since trainer.max_staleness={ahead} trains on older samples"
            )
            require("algorithm.rollout_correction", "none", corrected, stale)
        if algorithm.mask_truncated:
            nothing = "false, or algorithm.mask_truncated=true would leave nothing to train on"
            require("rollout.ignore_eos", "true", not rollout.ignore_eos, nothing)
        if workers := self.reference.workers:
            unused = "null, since with model.lora.rank above 0 the actor serves as the reference"
            require("reference.workers", workers, not self.model.lora.rank, unused)


def flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
