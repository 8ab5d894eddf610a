import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from rlvlm.errors import UserError
from rlvlm.workers.roles import require_fit
from rlvlm.workers.runtime.hardware import Hardware, can_compile, cuda_obstacle
from rlvlm.workers.runtime.survey import Cluster, GpuNode
from tests.processes import environment, shell

needs_compiler = pytest.mark.skipif(not shutil.which("gcc"), reason="It needs gcc.")


def test_auto_follows_the_hardware():
    bare, full = Hardware("cpu", bf16=False, vllm=False), Hardware("cuda", bf16=True, vllm=True)
    assert [h.compute_dtype("auto") for h in (bare, full)] == [torch.float32, torch.bfloat16]
    assert [h.rollout_engine("auto") for h in (bare, full)] == ["transformers", "vllm"]
    with pytest.raises(UserError, match="use rollout=transformers"):
        bare.rollout_engine("vllm")


@pytest.mark.parametrize("setting", ["auto", "vllm"])
def test_gpus_without_vllm_are_refused_unless_transformers_is_asked_for(setting):
    hardware = Hardware("cuda", bf16=True, vllm=False)
    with pytest.raises(UserError, match="scripts/setup --gpu"):
        hardware.rollout_engine(setting)
    assert hardware.rollout_engine("transformers") == "transformers"


@pytest.mark.slow
@needs_compiler
@pytest.mark.skipif(not torch.version.cuda, reason="It needs torch's CUDA build.")
def test_a_driver_that_is_too_old_is_named_with_both_versions(tmp_path):
    """The real torch meets a library that knows nothing but its version."""
    source = "int cuDriverGetVersion(int *version) { *version = 11040; return 0; }"
    shell("gcc", "-shared", "-o", tmp_path / "libcuda.so.1", "-x", "c", "-", input=source)
    program = "from rlvlm.workers.runtime.hardware import *; print(cuda_obstacle())"
    said = shell(sys.executable, "-c", program, env=environment(LD_LIBRARY_PATH=tmp_path)).stdout
    assert f"needs CUDA {torch.version.cuda}, and the driver supports CUDA 11.4" in said


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPUs.")
def test_a_cpu_build_of_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert f"torch {torch.__version__} is a CPU build" in cuda_obstacle()


@needs_compiler
def test_compiling_needs_a_compiler_and_pythons_headers(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr("sysconfig.get_path", lambda *_: tmp_path)
    assert can_compile()
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        assert not can_compile()
    (tmp_path / "Python.h").unlink()
    assert not can_compile()


@pytest.mark.parametrize(
    ("hardware", "compiles", "said"),
    [
        (Hardware("cuda", True, False), True, "lacks vLLM's CUDA build"),
        (Hardware("cuda", False, True), True, "has GPUs without bf16"),
        (Hardware("cuda", True, True), False, "has no C compiler"),
    ],
)
def test_a_node_is_refused_if_it_lacks_what_the_run_needs(hardware, compiles, said):
    def table(engine, dtype):
        setup = SimpleNamespace(dtype=dtype, actor=SimpleNamespace(compile=False))
        return [SimpleNamespace(engine=engine, setup=setup, stateful=True)]

    node, cluster = GpuNode("b", hardware, compiles), Cluster(True, Hardware("cuda", True, True))
    require_fit(node, table("transformers", torch.float32), cluster)
    with pytest.raises(UserError, match=f"The node b {said}"):
        require_fit(node, table("vllm", torch.bfloat16), cluster)
