"""Everything that can be checked before a worker starts."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from rlvlm.algorithm.parts import try_parts
from rlvlm.chat.demonstrations import row_encoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.console import say, warn
from rlvlm.data.entries import require_a_weight_each
from rlvlm.env.loading import FromPython
from rlvlm.errors import UserError, require
from rlvlm.models.files import WeightFiles
from rlvlm.models.forward.lora import lora_config
from rlvlm.models.spec import ModelSpec, named_as
from rlvlm.rewards.loading import Functions
from rlvlm.settings import ModelSettings, Settings, TeacherSettings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.inputs.fingerprints import grader_fingerprints, training_fingerprints
from rlvlm.trainer.inputs.scanner import Scanner
from rlvlm.trainer.inputs.teacher import check_teacher
from rlvlm.workers.env.pool import Environments
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.table import check_actor


@dataclass
class Inputs:
    """What the user brings to a run."""

    spec: ModelSpec
    encoder: PromptEncoder
    scorer: Scorer
    data: dict[str, Dataset]
    scanner: Scanner
    env: Environments | None = None
    #: Hashes of other files as the run found them, by the words that name each to the user.
    graders: dict[str, str] = field(default_factory=dict)
    training: dict[str, str] = field(default_factory=dict)

    @property
    def code(self) -> dict[str, str]:
        """A hash of the chat template, and of the user's source that the run started with."""
        template = ascii(self.spec.processor.chat_template).encode()
        hashes = {f"the reward {name}": digest for name, digest in self.scorer.digests().items()}
        if self.env and self.env.digest:
            hashes["the tools and environments"] = self.env.digest
        return hashes | {"the chat template": sha256(template).hexdigest()}

    def scan(self, seconds: float) -> None:
        for dataset in self.data.values():
            scanned = dataset.scan(self.scanner, seconds / len(self.data))
            for number, (index, _) in enumerate(scanned):
                if dataset.supervised and not number:  # Several columns could be what it teaches.
                    for episode in self.encoder.encode(dataset.rows[index]).episodes:
                        say(f"Row {index} teaches {episode.text!r:.200}")
        self.settle_bad_rows()

    def most_media(self) -> dict[str, int]:
        """The most images and videos in one sequence, of the kinds that the model takes."""
        kinds = self.spec.adapter.modalities()
        most = {kind: max(data.most_media[kind] for data in self.data.values()) for kind in kinds}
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
                raise UserError(
                    f"No row of {dataset.key} has an answer, which the reward {needy[0]} needs. "
                    "Name its column with data.columns.answer."
                    + " If the environment alone scores, set 'reward.functions=[]'."
                    * bool(self.env)
                )


def open_inputs(
    settings: Settings,
    sources: dict,
    folder: Path,
    cleanup: ExitStack,
    functions: Functions = None,
    from_python: FromPython | None = None,
) -> Inputs:
    """`sources` has the rows, or their names, by key: `data.train`, `data.val` or both."""
    try_parts(settings.algorithm)
    if (resets := bool(settings.env.factory)) and sources.get("data.train", "") is None:
        sources = sources | {"data.train": _blank_rows(settings)}
    # Here, since a factory that comes from Python is not among the overrides.
    named = settings.data.columns.prompt != "" or resets
    require("data.columns.prompt", "''", named, "a column's name or null, without env.factory")
    taught = "data.train" if settings.algorithm.supervised else None
    data = {
        key: Dataset(key, own, settings.data, folder, resets and key != taught, key == taught)
        for key, own in sources.items()
    }
    if trains := "data.train" in data:
        require_a_weight_each(settings.data, len(data["data.train"].rows.spans))
    if [dataset.is_drawn for dataset in data.values()] == [False, True]:
        warn(
            f"data.val is {sources['data.val']}, but data.train is your own. For your own data on "
            "a CPU, use recipe=cpu_sft and then recipe=cpu, which have no validation set."
        )
    needs_rewards = settings.algorithm.uses_rewards or not trains
    scores_steps = trains and settings.algorithm.uses_rewards
    scorer = Scorer(settings.reward, functions, resets, needs_rewards, settings.data, scores_steps)
    cleanup.enter_context(scorer)
    spec, env = ModelSpec(settings.model), None
    spec.source.pin(settings.model)
    if spec.source.base.is_local:  # A Hub model is checked by the workers, which download it.
        WeightFiles(spec, merged_in=None)
    if settings.model.lora.rank:
        lora_config(spec.skeleton, spec)
    check_actor(settings, spec, trains)
    if settings.actor.vision_lr is not None and not spec.adapter.modalities():
        raise UserError(f"actor.vision_lr needs a tower, and model.path={spec.path} has none.")
    _describe(spec)
    for name, judge in scorer.served.items():
        with named_as(f"reward.kwargs.{name}"):
            ModelSpec(ModelSettings(judge.path, trust_remote_code=settings.model.trust_remote_code))
    if not trains:  # The teacher has no part in an evaluation.
        settings = replace(settings, teacher=TeacherSettings())
    if settings.teacher.path:
        check_teacher(settings, spec)
        only = " Rewards are only logged: algorithm.advantage=grpo would add them."
        say(
            f"Teacher: {settings.teacher.path}."
            + only * (bool(scorer.rewards) and not needs_rewards)
        )
    if settings.env.is_used:
        env = cleanup.enter_context(Environments(settings, spec, from_python or FromPython()))
        env.keeps_copies = any("environments" in reward.wanted for reward in scorer.rewards)
        _describe_env(env, scorer, needs_rewards)
    for line in scorer.describe() if [*data] != [taught] else ():
        say(f"Reward {line}")
    encoder = row_encoder(settings, spec, env.catalogue if env else None)
    inputs = Inputs(spec, encoder, scorer, data, Scanner(settings, encoder, folder), env)
    if trains:
        inputs.graders = grader_fingerprints(settings, scorer.rewards, functions)
        inputs.training = training_fingerprints(settings, spec.source)
    return inputs


def _blank_rows(settings: Settings) -> list[dict[str, str]]:
    """An environment may make up its own problems, in `reset`."""
    if isinstance(settings.env.factory, dict):
        raise UserError("data.train is not set, but its rows must choose among env.factory.")
    if not settings.trainer.steps:
        raise UserError("data.train is not set. If `reset` makes the prompts, set trainer.steps.")
    return [{"prompt": ""}] * settings.trainer.prompts_per_step


def _describe_env(env: Environments, scorer: Scorer, needs_rewards: bool) -> None:
    for reward in scorer.rewards:
        if reward.undecided and reward.convention == "native" and not reward.declares_strings:
            warn(
                f"The reward {reward.name} gets each episode as one string, until it is seen to "
                "read a message. If it only counts messages, state trl_chat in reward.conventions. "
                "If it wants strings, annotate `completions: list[str]`."
            )
    for name, kind in env.catalogue.items():
        facts = ["it steps"] * kind.steps + ["it gives the reward part env"] * kind.rewards
        title = f"Environment {name}".strip() if kind.stateful else "Episodes"
        say(f"{title}: {'; '.join([*facts, 'tools: ' + (', '.join(kind.tool_names) or 'none')])}")
        if needs_rewards and not (kind.rewards or scorer.rewards):
            raise UserError(
                f"reward.functions is empty, and the {title.lower()} has neither `step` nor "
                "`get_reward`, so nothing would score its episodes."
            )


def _describe(spec: ModelSpec) -> None:
    base = spec.source.base
    facts = [spec.config.model_type, base.revision and f"commit {base.revision:.12}"]
    facts += ["dequantised from FP8"] if spec.quantisation else []
    say(f"Model: {base.path} ({', '.join(filter(None, facts))})")
    if spec.peft:
        use = "trained further" if spec.settings.lora.rank else "merged"
        say(f"  Its adapter {spec.path}, of rank {spec.peft.rank}, is {use}.")
