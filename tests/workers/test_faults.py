"""Errors that only a GPU gives, worded as their libraries word them."""

import traceback

import pytest
import torch
from ray import exceptions
from torch.distributed import DistBackendError

from rlvlm.errors import TrainingError, UserError
from rlvlm.workers.runtime.faults import WorkerLost, explain
from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.supervisor import Restarts

NCCL = "NCCL error in: NCCLUtils.cpp:93, unhandled cuda error, NCCL version 2.29.7\nLast error:\n"


@pytest.fixture
def log(tmp_path):
    (tmp_path / "actor-1.log").touch()
    return WorkerLog(tmp_path / "actor-1.log")


def explained(cause, log=None):
    error = exceptions.RayTaskError(
        "call", "".join(traceback.format_exception(cause)), cause, ip="a"
    )
    return explain(error.as_instanceof_cause(), "actor", "actor worker 1", log)


@pytest.mark.parametrize(
    "cause",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB."),
        torch.AcceleratorError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"),
        DistBackendError(f"{NCCL}Cuda failure 2 'out of memory'"),
        DistBackendError(f"{NCCL}Failed to CUDA calloc async 608 bytes"),
        RuntimeError("CUDA Error: out of memory at csrc/cumem_allocator.cpp:139"),
        RuntimeError("Executor failed: Worker failed with error 'CUDA out of memory. Tried'"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=str,
)
def test_each_spelling_of_no_gpu_memory_points_to_plan_and_is_no_lost_peer(cause):
    fault = explained(cause)
    assert type(fault) is TrainingError and str(cause) in str(fault)
    assert all(word in str(fault) for word in ("`rlvlm plan`", "plan.nodes", "plan.gpu_gib"))


@pytest.mark.parametrize(
    ("written", "said"),
    [("torch.OutOfMemoryError: CUDA out of memory.", "rlvlm plan"), ("ValueError: x", "Its log")],
)
def test_the_error_of_a_process_that_vllm_started_is_read_from_the_log(log, written, said):
    log.path.write_text(f"(Worker_TP1 pid=7) ERROR [multiproc_executor.py:8] {written}\n")
    fault = explained(Exception("WorkerProc initialization failed due to an exception."), log)
    assert type(fault) is TrainingError and written in str(fault) and said in str(fault)


def test_a_lack_of_host_memory_is_not_taken_for_one_of_gpu_memory():
    killed = exceptions.OutOfMemoryError("The node is low on memory.\nRefer to the documentation.")
    assert "died: The node is low on memory." in str(explain(killed, "actor", "worker 1", None))
    assert isinstance(explained(exceptions.OutOfMemoryError("The node is low")), WorkerLost)
    assert isinstance(explained(DistBackendError(f"{NCCL}Failed to CUDA host alloc")), WorkerLost)


def test_our_own_errors_and_bugs_pass_as_they_are():
    assert explained(mistake := UserError("row 3")) is mistake
    assert isinstance(explained(KeyError("bug")), exceptions.RayTaskError)


def test_an_nccl_error_is_whole_and_has_that_workers_nccl_warnings(log, tmp_path):
    (tmp_path / "actor-1.nccl-7.log").write_text("a NCCL INFO fine\na NCCL WARN No route to host\n")
    (tmp_path / "actor-10.nccl-8.log").write_text("b NCCL WARN another rank's\n")
    lost = explained(DistBackendError(f"{NCCL}socketStartConnect failed"), log)
    assert lost.in_setup and str(lost) == (
        f"actor worker 1 had an NCCL error: DistBackendError: {NCCL}socketStartConnect failed\n"
        f"a NCCL WARN No route to host\nIts log: {log.path}"
    )


def test_a_lack_of_memory_that_only_nccls_log_tells_of_is_found(log, tmp_path):
    (tmp_path / "actor-1.nccl-7.log").write_text("a NCCL WARN Cuda failure 2 'out of memory'\n")
    fault = explained(RuntimeError("NCCL error: unhandled cuda error"), log)
    assert type(fault) is TrainingError and "`rlvlm plan`" in str(fault)


def test_a_worker_that_nccls_watchdog_ended_is_quoted(log):
    assert not explain(exceptions.RayActorError(), "actor", "actor worker 1", log).in_setup
    log.path.write_text(
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  {NCCL}Connection closed\nException raised from run\nframe #0: c10::Error\n"
    )
    lost = explain(exceptions.RayActorError(), "actor", "actor worker 1", log)
    assert lost.in_setup and f"{NCCL}Connection closed\nIts log" in str(lost)


def test_an_nccl_error_is_retried_only_once_a_step_has_worked():
    restarts, lost = Restarts(3), explained(DistBackendError(NCCL))
    restarts.started = True
    with pytest.raises(TrainingError, match="(?s)Last error.*not retried"):
        restarts.spend(lost, "Again.")
    restarts.reached(1)
    restarts.spend(lost, "Again.")
    assert restarts.total == 1
