"""Everything that can be checked before a worker starts."""

import shlex
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from rlvlm.algorithm.parts import loss_inputs, needs_reference, try_parts
from rlvlm.chat.demonstrations import row_encoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.console import say, warn
from rlvlm.data.entries import require_a_weight_each
from rlvlm.env.loading import FromPython
from rlvlm.episode import Group
from rlvlm.errors import UserError, require
from rlvlm.models.files import WeightFiles
from rlvlm.models.spec import ModelSpec, named_as
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources
from rlvlm.progress import doing
from rlvlm.rewards.loading import Functions
from rlvlm.settings import ModelSettings, Settings, TeacherSettings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.inputs.fingerprints import grader_fingerprints, training_fingerprints
from rlvlm.trainer.inputs.made_up_completions import trial_groups, trial_requests
from rlvlm.trainer.inputs.scanner import Scanner
from rlvlm.trainer.inputs.teacher import check_teacher
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.table import check_actor
from rlvlm.workers.user_code.environments import Environments
from rlvlm.workers.user_code.scorer import Scorer

#: Users' code that loads within this time shows its mistakes before anything else starts.
QUICK_LOAD_S = 2.0


@dataclass
class Outline:
    """What decides a run's roles. It is known while the user's code still loads."""

    spec: ModelSpec
    scorer: Scorer
    data: dict[str, Dataset]
    #: The files of a user's own advantage and loss, as the run found them.
    algorithm_sources: Sources


@dataclass
class Inputs(Outline):
    """What the user brings to a run."""

    encoder: PromptEncoder
    scanner: Scanner
    env: Environments | None = None
    #: Hashes of other files as the run found them, by the words that name each to the user.
    graders: dict[str, str] = field(default_factory=dict)
    training: dict[str, str] = field(default_factory=dict)
    _has_conventions: bool = False

    @property
    def has_rewards(self) -> bool:
        kinds = self.env.catalogue.values() if self.env else ()
        return bool(self.scorer.rewards) or any(kind.gives_reward for kind in kinds)

    @property
    def code(self) -> dict[str, str]:
        """A hash of the chat template, and of the user's source that the run started with."""
        template = ascii(self.spec.processor.chat_template).encode()
        hashes = {f"the reward {name}": digest for name, digest in self.scorer.digests().items()}
        if self.env and self.env.digest:
            name = "the agent" if self.env.settings.has_agent else "the tools and environments"
            hashes[name] = self.env.digest
        return hashes | {"the chat template": sha256(template).hexdigest()}

    def scan(self, seconds: float) -> None:
        for dataset in self.data.values():
            scanned = dataset.scan(self.scanner, seconds / len(self.data))
            for number, (index, _) in enumerate(scanned):
                if dataset.supervised and not number:  # Several columns could be what it teaches.
                    for episode in self.encoder.encode(dataset.rows[index]).episodes:
                        say(f"Row {index} of {dataset.key} teaches {episode.text!r:.200}")
        self.settle_bad_rows()

    def settle_rewards(self) -> None:
        """Decides each reward's convention on a few of the scanned rows, and says what it is."""
        datasets = [dataset for dataset in self.data.values() if not dataset.supervised]
        if datasets:
            self.decide_conventions(lambda: trial_groups(datasets, self.encoder))

    def decide_conventions(self, groups: Callable[[], Iterable[Group]]) -> None:
        """It does so once. `groups` gives prompts for the trial."""
        if self._has_conventions:
            return
        tokenizer, scorer = self.spec.tokenizer, self.scorer
        unannotated = [r.name for r in scorer.rewards if r.undecided and not r.declares_strings]
        wait(scorer.decide_conventions(lambda: trial_requests(groups(), tokenizer, scorer)))
        self._has_conventions = True
        for reward in scorer.rewards:
            say(f"Reward {reward.describe()}")
            if self.env and reward.name in unannotated and reward.convention == "native":
                warn(
                    f"The reward {reward.name} gets each episode as one string, since it reads no "
                    "message. If it only counts messages, state trl_chat in reward.conventions. "
                    "If it wants strings, annotate `completions: list[str]`."
                )
        if names := [reward.name for reward in scorer.rewards if reward.may_want_the_step]:
            say(
                f"  A call of {', '.join(names)} gets one prompt's completions, where TRL and verl "
                "give a whole batch. If it compares prompts, set its reward.scope to step."
            )

    def most_media(self) -> dict[str, int]:
        """The most images and videos in one sequence, of the kinds that the model takes."""
        kinds = self.spec.adapter.modalities()
        datasets = self.data.values()
        most = {
            kind: max((data.most_media[kind] for data in datasets), default=0) for kind in kinds
        }
        if self.env and "image" in most:
            most["image"] += self.env.settings.max_images
        return most

    def settle_bad_rows(self) -> None:
        errors = []
        for dataset in self.data.values():
            try:
                dataset.settle_bad_rows()
            except UserError as error:
                errors.append(str(error))
        if errors:
            raise UserError("\n".join(errors))

    def require_answers(self, uses_rewards: bool) -> None:
        """Without answers, these built-in rewards score nothing, and a run would learn nothing."""
        needy = [r.name for r in self.scorer.rewards if r.source in ("accuracy", "iou", "anls")]
        for dataset in self.data.values():
            if needy and not dataset.answered and (uses_rewards or dataset.key == "data.val"):
                message = (
                    f"No row of {dataset.key} has an answer, which the reward {needy[0]} needs. "
                    "Name its column with data.columns.answer."
                )
                if self.env:
                    message += (
                        " If the environment or the agent alone scores, set 'reward.functions=[]'."
                    )
                raise UserError(message)


def open_inputs(
    settings: Settings,
    sources: dict,
    folder: Path,
    cleanup: ExitStack,
    functions: Functions = None,
    from_python: FromPython | None = None,
    own_loop: bool = False,
    in_this_process: bool = False,
    meanwhile: Callable[[Outline], None] | None = None,
) -> Inputs:
    """`sources` has the rows, or their names, by key: `data.train`, `data.val` or both.

    A user's `own_loop` trains with or without `data.train`, and may set the rewards itself.
    `in_this_process` is where the user's code then runs, in place of processes of its own.
    `meanwhile` is called if that code is slow to load.
    """
    cleanup.callback(files.forget)
    algorithm_sources = try_parts(settings.algorithm, bool(settings.teacher.path))
    if "data.train" in sources and not own_loop:
        _refuse_unused_models(settings)
    resets = settings.env.makes_prompts
    if needs_no_rows := resets and sources.get("data.train", "") is None:
        sources = sources | {"data.train": _blank_rows(settings)}
    # Here, since a factory that comes from Python is not among the overrides.
    named = settings.data.columns.prompt != "" or resets
    require("data.columns.prompt", "''", named, "a column's name or null, without env.factory")
    trains = own_loop or "data.train" in sources
    has_functions = bool(settings.reward.functions if functions is None else functions)
    taught = ["data.train"] if settings.algorithm.supervised else []
    if taught and trains and not (has_functions or resets):  # Nothing could score its samples.
        taught.append("data.val")
    data = {
        key: Dataset(key, rows, settings.data, folder, resets and key not in taught, key in taught)
        for key, rows in sources.items()
    }
    if "data.train" in data:
        require_a_weight_each(settings.data, len(data["data.train"].rows.spans))
    if [dataset.is_synthetic for dataset in data.values()] == [False, True] and not needs_no_rows:
        warn(
            f"data.val is {sources['data.val']}, but data.train is your own. For your own data on "
            "a CPU, use recipe=cpu_sft and then recipe=cpu, which have no validation set."
        )
    needs_rewards = (settings.algorithm.uses_rewards or not trains) and not own_loop
    scores_steps = trains and settings.algorithm.uses_rewards
    scorer = Scorer(
        settings.reward,
        functions,
        resets,
        needs_rewards,
        settings.data,
        scores_steps,
        in_this_process,
    )
    cleanup.callback(scorer.close)
    if in_this_process:  # There they take turns anyway, and share the environment variables.
        scorer.wait_until_loaded()
    env = None
    if settings.env.is_used:
        env = Environments(settings, from_python or FromPython(), in_this_process)
        cleanup.callback(env.close)
    spec = _open_model(settings, trains)
    for name, judge in scorer.served.items():
        with named_as(f"reward.kwargs.{name}"):
            ModelSpec(ModelSettings(judge.path, trust_remote_code=settings.model.trust_remote_code))
    if not trains:  # The teacher has no part in an evaluation.
        settings = replace(settings, teacher=TeacherSettings())
    if settings.teacher.path:
        check_teacher(settings, spec)
        note = f"Teacher: {settings.teacher.path}."
        if scorer.rewards and not settings.algorithm.uses_rewards:
            note += " Rewards are only logged: algorithm.advantage=grpo would add them."
        say(note)
    with doing("loading the rewards"):
        if meanwhile and not _is_quick(scorer, env):
            meanwhile(Outline(spec, scorer, data, algorithm_sources))
        scorer.wait_until_loaded()
    if env:
        with doing("loading the tools, environment or agent"):
            env.wait_until_loaded()
        env.keeps_copies = any("environments" in reward.wanted for reward in scorer.rewards)
        if settings.env.has_agent:
            _describe_agent(settings, env)
        else:
            _describe_env(env, scorer, needs_rewards)
    encoder = row_encoder(settings, spec, env.catalogue if env else None)
    scanner = Scanner(settings, encoder, folder)
    inputs = Inputs(spec, scorer, data, algorithm_sources, encoder, scanner, env)
    if trains:
        inputs.graders = grader_fingerprints(settings, scorer.rewards, functions)
        inputs.training = training_fingerprints(settings, spec.source)
    return inputs


def _open_model(settings: Settings, trains: bool) -> ModelSpec:
    spec = ModelSpec(settings.model)
    spec.source.pin(settings.model)
    if spec.source.base.is_local:  # A Hub model is checked by the workers, which download it.
        WeightFiles(spec, merged_in=None)
    if settings.model.lora.rank:
        from rlvlm.models.forward.lora import lora_config  # Only these runs wait for peft's import.

        lora_config(spec.skeleton, spec)
    check_actor(settings, spec, trains)
    if settings.actor.vision_lr is not None and not spec.adapter.modalities():
        raise UserError(f"actor.vision_lr needs a tower, and model.path={spec.path} has none.")
    _describe(spec)
    return spec


def _is_quick(*users_code: Scorer | Environments | None) -> bool:
    """Raises the error of code that has failed by then."""
    deadline = time.monotonic() + QUICK_LOAD_S
    is_quick = True
    for code in filter(None, users_code):
        if code.loading.ends_within(deadline - time.monotonic()):
            code.wait_until_loaded()
        else:
            is_quick = False
    return is_quick


def _refuse_unused_models(settings: Settings) -> None:
    """Only for a built-in loop, since a user's own may ask them for log-probs."""
    algorithm, workers = settings.algorithm, settings.reference.workers
    unused = "null, since algorithm.kl_coef=0 starts no reference"
    require("reference.workers", workers, not workers or needs_reference(algorithm), unused)
    is_read = algorithm.distill_coef > 0 or "teacher_log_probs" in loss_inputs(algorithm)
    unused = "above 0, unless algorithm.loss names teacher_log_probs"
    require("algorithm.distill_coef", algorithm.distill_coef, is_read, unused)


def _blank_rows(settings: Settings) -> list[dict[str, str]]:
    """An environment may make up its own problems, in `reset`."""
    if isinstance(settings.env.factory, dict):
        raise UserError("data.train is not set, but its rows must choose among env.factory.")
    if not settings.trainer.steps:
        raise UserError(
            "data.train is not set. If `reset` or an agent makes the prompts, set trainer.steps."
        )
    return [{"prompt": ""}] * settings.trainer.prompts_per_step


def _describe_env(env: Environments, scorer: Scorer, needs_rewards: bool) -> None:
    for name, kind in env.catalogue.items():
        facts = ["it steps"] * kind.has_step + ["it gives the reward part env"] * kind.gives_reward
        title = f"Environment {name}".strip() if kind.stateful else "Episodes"
        say(f"{title}: {'; '.join([*facts, 'tools: ' + (', '.join(kind.tool_names) or 'none')])}")
        if needs_rewards and not (kind.gives_reward or scorer.rewards):
            raise UserError(
                f"reward.functions is empty, and the {title.lower()} has neither `step` nor "
                "`get_reward`, so nothing would score its episodes."
            )


def _describe_agent(settings: Settings, env: Environments) -> None:
    say(f"Agent: {settings.env.agent or shlex.join(settings.env.command)}")
    if env.keeps_copies:
        raise UserError("A reward function names `environments`, and an agent's episode has none.")
    for name in ("system_prompt", "prompt_template", "prefill"):
        if getattr(settings.data, name) and not settings.algorithm.supervised:
            warn(f"data.{name} has no effect, since the agent writes its own messages.")


def _describe(spec: ModelSpec) -> None:
    base = spec.source.base
    facts = [spec.config.model_type, base.revision and f"commit {base.revision:.12}"]
    facts += ["dequantised from FP8"] if spec.quantisation else []
    say(f"Model: {base.path} ({', '.join(filter(None, facts))})")
    if spec.peft:
        use = "trained further" if spec.settings.lora.rank else "merged"
        say(f"  Its adapter {spec.path}, of rank {spec.peft.rank}, is {use}.")
