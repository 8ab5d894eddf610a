import gc
import multiprocessing
import os
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import cloudpickle
import pytest
from hypothesis import settings
from xdist.scheduler import LoadScopeScheduling

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["RAY_ADDRESS"] = "local"  # Never a cluster that happens to run on this machine.
os.environ["OMP_NUM_THREADS"] = "1"  # Models are tiny, and busy cores make threads wait.
os.environ.update(RAY_worker_niceness="0")  # The other test process would starve nice workers.
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0")  # A stray call must not start Ray's own way.
ON_GPU = os.environ.get("RLVLM_TEST_GPU") == "1"
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Most tests start more ranks than there are GPUs.
ROOT = Path(__file__).parent.parent
_pools_end = ExitStack()
_FAILED_ON_THE_POOL = pytest.StashKey[bool]()


def extra(*values):
    """A case that runs only with `scripts/test --all`."""
    return pytest.param(*values, marks=pytest.mark.extra)


def cases(values, *usual):
    """All of the values, of which only the `usual` ones run without `--all`."""
    assert set(usual) <= set(values)
    return [value if value in usual else extra(value) for value in values]


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Not by XDG_CACHE_HOME, which would also hide what uv, vLLM and the Hub have kept."""
    os.environ["RLVLM_CACHE_DIR"] = str(folder := tmp_path_factory.mktemp("caches"))
    return folder


@pytest.fixture(autouse=True)
def own_cache(caches, monkeypatch):
    """No test finds another's scan."""
    monkeypatch.setenv("RLVLM_CACHE_DIR", str(folder := caches / uuid.uuid4().hex))
    return folder


@pytest.fixture(autouse=True)
def patient_start(monkeypatch):
    """Whether workers start beside a reward's import must not depend on the machine's load."""
    monkeypatch.setattr("rlvlm.trainer.inputs.preflight.QUICK_LOAD_S", 600)


@pytest.fixture(scope="module", autouse=True)
def sent_by_value(request):
    """A reward's or a tool's process would take seconds to import the test's module, with torch."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    from tests.tiny import build

    return cache(lambda family: str(build(family, tmp_path_factory.mktemp(family))))


@pytest.fixture(scope="session")
def one_rank():
    """Makes this process a world of one, for engines that run right here."""
    import torch.distributed as dist

    from rlvlm.compat.torch import configure_cudnn

    configure_cudnn()  # As a worker does.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        backend = "cuda:nccl,cpu:gloo" if ON_GPU else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield
    dist.destroy_process_group()


@pytest.fixture
def pool():
    """Gives Ray workers by role and count. They last until a file outside tests/ranks begins."""
    return _pool()


@pytest.fixture(scope="module")
def running_ray():
    """The pool's Ray, for a file that starts workers of its own."""
    _pool()


@cache
def _pool():
    from rlvlm.workers.runtime.cluster import connected
    from tests.pool import Pool

    _pools_end.callback(_pool.cache_clear)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))  # So that workers can import tests.engines.
        patch.setenv("RAY_enable_metrics_collection", "0")
        patch.setenv("RAY_task_events_report_interval_ms", "0")
        _pools_end.enter_context(connected())
    return Pool(_pools_end)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "pool" in item.fixturenames and _pool.cache_info().currsize:
        report.sections.append(("stacks of the pool's workers", _pool().stacks()))
        item.stash[_FAILED_ON_THE_POOL] = True
    return report


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Even idle, the pool takes a tenth of two cores. After a failure, a worker may be stuck."""
    leaves = not nextitem or (nextitem.path != item.path and nextitem.path.parent.name != "ranks")
    if leaves or _FAILED_ON_THE_POOL in item.stash:
        _pools_end.close()


@pytest.fixture(scope="session")
def apart():
    """Calls a function in a process that is kept for dry runs, which change torch for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda function, *args: process.submit(function, *args).result()


@pytest.fixture
def pooled(pool, monkeypatch):
    """Runs of the real driver take their processes from the pool."""
    from tests.runs import use_workers

    use_workers(pool, monkeypatch)


@pytest.fixture
def local(one_rank, monkeypatch):
    """Runs of the real driver keep their engines in this process."""
    from tests.local import end_all, install, local_workers
    from tests.runs import use_workers

    install(monkeypatch)
    use_workers(local_workers, monkeypatch)
    yield local_workers
    end_all()


def pytest_collection_finish():
    """The imports live for good, and each full collection would spend seconds on them."""
    gc.freeze()
    gc.set_threshold(50_000)  # The same holds for what the tests import later.


def pytest_xdist_make_scheduler(config, log):
    """Files stay whole, and those under tests/ranks share one process and its pool of workers.

    pytest-xdist 3.8's own `loadgroup` forms no groups under pytest 9.2.
    """

    class ByWorkers(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return "ranks" if nodeid.startswith("tests/ranks/") else nodeid.partition("::")[0]

    return ByWorkers(config, log)
