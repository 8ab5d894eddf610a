"""Everything that can be checked before a worker starts."""

from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from rlvlm.algorithm.parts import try_parts
from rlvlm.console import say, warn
from rlvlm.errors import UserError
from rlvlm.models.files import WeightFiles
from rlvlm.models.lora import lora_config
from rlvlm.models.prompts import PromptEncoder
from rlvlm.models.spec import ModelSpec
from rlvlm.rewards.loading import Functions
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.training.megatron.families import check_supported


@dataclass
class Inputs:
    """What the user brings to a run."""

    spec: ModelSpec
    encoder: PromptEncoder
    scorer: Scorer
    data: dict[str, Dataset]

    @property
    def code(self) -> dict[str, str]:
        """A hash of the chat template, and of the source that each reward started with."""
        template = ascii(self.spec.processor.chat_template).encode()
        hashes = {f"the reward {name}": digest for name, digest in self.scorer.digests().items()}
        return hashes | {"the chat template": sha256(template).hexdigest()}

    def scan(self, seconds: float) -> None:
        for dataset in self.data.values():
            for _ in dataset.scan(self.encoder, seconds / len(self.data)):
                pass
        self.settle_bad_rows()

    def most_media(self) -> dict[str, int]:
        """The most images and videos in one row, of the kinds that the model takes."""
        kinds = self.spec.adapter.modalities()
        return {kind: max(data.most_media[kind] for data in self.data.values()) for kind in kinds}

    def settle_bad_rows(self) -> None:
        errors = []
        for dataset in self.data.values():
            try:
                dataset.settle_bad_rows()
            except UserError as error:
                errors.append(str(error))
        if errors:
            raise UserError("\n".join(errors))

    def require_answers(self) -> None:
        """Without answers, these built-in rewards score nothing, and a run would learn nothing."""
        needy = [r.name for r in self.scorer.rewards if r.source in ("accuracy", "iou")]
        for dataset in self.data.values():
            if needy and not dataset.answered:
                raise UserError(
                    f"No row of {dataset.key} has an answer, which the reward {needy[0]} needs. "
                    "Name its column with data.columns.answer."
                )


def open_inputs(
    settings: Settings, sources: dict, folder: Path, cleanup: ExitStack, functions: Functions = None
) -> Inputs:
    """`sources` has the rows, or their names, by key: `data.train`, `data.val` or both."""
    try_parts(settings.algorithm)
    data = {key: Dataset(key, source, settings.data, folder) for key, source in sources.items()}
    if [dataset.is_drawn for dataset in data.values()] == [False, True]:
        warn(
            f"data.val is {sources['data.val']}, but data.train is your own. For your own data on "
            "a CPU, use recipe=cpu, which has no validation set and shuffles."
        )
    scorer = cleanup.enter_context(Scorer(settings.reward, functions))
    spec = ModelSpec(settings.model)
    spec.source.pin(settings.model)
    if spec.source.base.is_local:  # A Hub model is checked by the workers, which download it.
        WeightFiles(spec, merged_in=None)
    if settings.model.lora.rank:
        lora_config(spec.skeleton, spec)
    if settings.actor.engine == "megatron":
        check_supported(spec, settings.actor, settings.longest_sequence)
    _describe(spec)
    for line in scorer.describe():
        say(f"Reward {line}")
    encoder = PromptEncoder(spec, settings.data, settings.rollout.longest_completion)
    return Inputs(spec, encoder, scorer, data)


def _describe(spec: ModelSpec) -> None:
    base = spec.source.base
    facts = [spec.config.model_type, base.revision and f"commit {base.revision:.12}"]
    facts += ["dequantised from FP8"] if spec.quantisation else []
    say(f"Model: {base.path} ({', '.join(filter(None, facts))})")
    if spec.peft:
        use = "trained further" if spec.settings.lora.rank else "merged"
        say(f"  Its adapter {spec.path}, of rank {spec.peft.rank}, is {use}.")
