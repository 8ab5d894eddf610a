"""Workers that run their real engines in this process, for tests of the driver's logic.

A call runs when the driver waits for it, after that worker's earlier calls. Its arguments and
results are copied, as Ray would copy them.
"""

import copy
import itertools
from collections import deque
from types import SimpleNamespace

import ray

from rlvlm.workers.runtime import client as group
from rlvlm.workers.runtime import supervisor, worker

_numbers = itertools.count()


class Ref:
    def __init__(self, owner):
        self.owner, self.outcome = owner, None

    def __deepcopy__(self, memo):
        return self

    def settle(self):
        while self.outcome is None:
            self.owner.run_next()
        return self


class _Worker(worker.Worker):
    def __init__(self, handle):
        self.number, self._handle = next(_numbers), lambda: handle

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
        self.owner.calls.append((self.name, *copy.deepcopy((args, named)), refs))
        return refs if self.count > 1 else refs[0]


class LocalWorker:
    """Stands in for the Ray handle of a Worker."""

    def __init__(self):
        self.inner, self.calls, self.dead = _Worker(self), deque(), False

    def __getattr__(self, name):
        return Method(self, name)

    def run_next(self):
        name, args, named, refs = self.calls.popleft()
        try:
            if self.dead:
                raise ray.exceptions.RayActorError
            args = [get(value) if isinstance(value, Ref) else value for value in args]
            result = getattr(self.inner, name)(*args, **named)
            outcomes = [(value, None) for value in (result if len(refs) > 1 else [result])]
        except Exception as error:
            outcomes = [(None, error)] * len(refs)
        for ref, outcome in zip(refs, outcomes, strict=True):
            ref.outcome = outcome


def get(refs, **options):
    if isinstance(refs, list):
        return [get(ref) for ref in refs]
    if not isinstance(refs, Ref):
        return ray.get(refs, **options)
    value, error = refs.settle().outcome
    if error:
        raise error
    return copy.deepcopy(value)


def wait(refs, **options):
    return ([refs[0].settle()], refs[1:]) if isinstance(refs[0], Ref) else ray.wait(refs, **options)


def kill(handle):
    if isinstance(handle, LocalWorker):
        handle.dead = True
    else:
        ray.kill(handle)


def install(patch):
    """Lets the driver call local workers as well as Ray's."""
    either = SimpleNamespace(get=get, wait=wait, kill=kill, ObjectRef=Ref)
    for module in (group, supervisor, worker):
        patch.setattr(module, "ray", either)


def local_workers(role, count):
    assert count == 1 or role == "rollout", "Several ranks need processes of their own."
    return [LocalWorker() for _ in range(count)]
