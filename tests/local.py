"""Workers that run their real engines in this process, for tests of the driver's logic.

Each has a thread, on which its calls run in order. Arguments and results are copied, as Ray would
copy them.
"""

import asyncio
import copy
import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import ray
import torch

from rlvlm.workers.data import media
from rlvlm.workers.rollout import weight_sync
from rlvlm.workers.runtime import client, supervisor, worker
from rlvlm.workers.training.engine import TrainingEngine

_numbers = itertools.count()
#: Loading a model patches torch, and training engines share this process's world of one rank.
_alone = threading.Lock()
_started = []


class Ref:
    def __init__(self, owner):
        self.owner, self.outcome = owner, Future()
        self.outcome.set_running_or_notify_cancel()

    def __deepcopy__(self, memo):
        return self

    def __await__(self):
        return copy.deepcopy((yield from asyncio.wrap_future(self.outcome).__await__()))


class _Worker(worker.Worker):
    def __init__(self):
        self.number, self.engine = next(_numbers), None

    def where(self):
        return f"local {self.number}"

    def listen(self):
        return None


class Method:
    def __init__(self, owner, name, num_returns=1):
        self.owner, self.name, self.count = owner, name, num_returns

    def options(self, num_returns):
        return Method(self.owner, self.name, num_returns)

    def remote(self, *args, **named):
        refs = [Ref(self.owner) for _ in range(self.count)]
        self.owner.thread.submit(self.owner.run, self.name, *copy.deepcopy((args, named)), refs)
        return refs if self.count > 1 else refs[0]


class LocalWorker:
    """Stands in for the Ray handle of a Worker."""

    def __init__(self):
        self.inner, self.thread, self.dead = _Worker(), ThreadPoolExecutor(1), False
        _started.append(self)

    def __getattr__(self, name):
        return Method(self, name)

    def run(self, name, args, named, refs):
        try:
            if self.dead:
                raise ray.exceptions.RayActorError
            args = [get(value) if isinstance(value, Ref) else value for value in args]
            is_alone = name == "start" or isinstance(self.inner.engine, TrainingEngine)
            with _alone if is_alone else nullcontext():
                result = getattr(self.inner, name)(*args, **named)
        except BaseException as error:
            for ref in refs:
                ref.outcome.set_exception(error)
        else:
            for ref, value in zip(refs, result if len(refs) > 1 else [result], strict=True):
                ref.outcome.set_result(value)


def get(refs, **options):
    if isinstance(refs, list):
        return [get(ref) for ref in refs]
    if not isinstance(refs, Ref):
        return ray.get(refs, **options)
    return copy.deepcopy(refs.outcome.result())


def kill(handle):
    if isinstance(handle, LocalWorker):
        handle.dead = True
    else:
        ray.kill(handle)


def install(patch):
    """Lets the driver call local workers as well as Ray's."""
    either = SimpleNamespace(get=get, kill=kill, ObjectRef=Ref)
    for module in (client, supervisor, media):
        patch.setattr(module, "ray", either)
    if torch.cuda.is_available():  # CUDA's IPC and NCCL each need a second process.
        patch.setattr(weight_sync, "choose_route", lambda *args: "host")


def end_all():
    """No call of one test may run during the next."""
    for handle in _started:
        handle.dead = True
    while _started:
        _started.pop().thread.shutdown()


def local_workers(role, count):
    assert count == 1 or role == "rollout", "Several ranks need processes of their own."
    return [LocalWorker() for _ in range(count)]
