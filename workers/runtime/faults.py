"""What a worker's failure means: what the user is told, and whether to try again."""

import re

from ray import exceptions

from rlvlm.errors import TrainingError, UserError
from rlvlm.workers.runtime.logs import WorkerLog

#: Ray's errors for a process that is no more.
GONE = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,  # Its node died before it started.
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,
)
_PEER_GONE = re.compile(r"gloo|NCCL|Dist\w*Error|EngineDead|Executor failed|Worker.* died", re.I)
# As torch, the CUDA runtime, vLLM's allocator, Triton, NCCL and cuBLAS spell it.
_NO_GPU_MEMORY = re.compile(
    r"torch\.OutOfMemoryError|\bCUDA\b.{0,20}out of memory|Failed to CUDA [cm]alloc"
    r"|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED",
    re.I,
)


class WorkerLost(TrainingError):
    """A worker died or hung. Unlike other errors, this one may not happen again."""

    def __init__(self, role: str, message: str, in_setup: bool = False) -> None:
        """`in_setup` marks what a cluster that is set up wrongly would do at every try."""
        super().__init__(message)
        self.role, self.in_setup = role, in_setup
        #: Its number in the role, if one call's failure showed the loss.
        self.worker: int | None = None


def explain(error: Exception, role: str, label: str, log: WorkerLog | None) -> Exception:
    """What to raise for Ray's error. That is the error itself, if it can only be a bug."""
    if isinstance(error, exceptions.RayTaskError):
        cause, evidence = error.cause, str(error)
        said = f"{type(cause).__name__}: {cause}".strip()
    else:
        cause, evidence = None, log.abort_message() if log else ""
        lines = str(error).strip().splitlines()
        # Ray gives a lack of host memory first, and any other cause last.
        line = lines[0 if isinstance(error, exceptions.OutOfMemoryError) else -1]
        ended = line.partition(" There are some potential")[0]
        said = f"{ended}\n{evidence}".strip()
    if hidden := "WorkerProc initialization failed" in said:  # A process of vLLM's own failed.
        said = "\n".join([said, *(log.errors() if log else [])])
    nccl = "NCCL" in said
    whole = "\n".join([said, *(log.nccl_warnings() if log and nccl else [])])
    where = f"\nIts log: {log.path}" if log and log.path.exists() else ""
    if _NO_GPU_MEMORY.search(f"{evidence}\n{whole}"):
        return TrainingError(
            f"{label} ran out of GPU memory. {whole}{where}\n"
            "To see where the memory goes and which settings would fit, run `rlvlm plan` with the "
            "same overrides, plus plan.nodes, plan.gpus (of each node) and plan.gpu_gib."
        )
    if cause is None:
        return WorkerLost(role, f"{label} died: {whole}{where}", nccl)
    if isinstance(cause, UserError | TrainingError):
        return cause
    if hidden:
        return TrainingError(f"{label} can't start: {whole}{where}")
    if isinstance(cause, GONE) or _PEER_GONE.search(said.splitlines()[0]):
        what = "had an NCCL error" if nccl else "lost a peer"
        return WorkerLost(role, f"{label} {what}: {whole}{where}", nccl)
    return error
