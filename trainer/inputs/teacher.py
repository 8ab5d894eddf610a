"""Checks that the model which a run distils can score the student's tokens."""

from rlvlm.errors import UserError
from rlvlm.models.files import WeightFiles
from rlvlm.models.spec import ModelSpec, named_as
from rlvlm.settings import Settings
from rlvlm.workers.training.sharing_check import require_splittable


def check_teacher(settings: Settings, student: ModelSpec) -> None:
    """Also records its Hub commit."""
    with named_as("teacher"):
        spec = ModelSpec(settings.teacher.model(settings.model))
        require_splittable(spec, settings.actor.context_parallel)
    ours, theirs = student.tokenizer.get_vocab(), spec.tokenizer.get_vocab()
    if differing := sorted(token for token, _ in ours.items() ^ theirs.items()):
        raise UserError(
            f"teacher.path={spec.path} has another tokenizer than model.path={student.path}: "
            f"they have {len(theirs)} and {len(ours)} tokens, and differ in {differing[0]!r}. "
            "Distillation compares them token by token, so choose a teacher of the same family."
        )
    if spec.source.base.is_local:
        with named_as("teacher"):
            WeightFiles(spec, merged_in=None)
    settings.teacher.revision = spec.source.given.revision
