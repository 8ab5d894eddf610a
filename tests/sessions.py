"""Checks of `rlvlm.Session` that run on one rank and on several."""

import numpy as np
import ray
import torch

from rlvlm.workers.runtime.event_loop import Job
from tests.engines import RecordingFsdp
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import mixed_rows


def tiny_session(model, folder):
    """Overrides with no data and no reward."""
    return [
        f"model.path={model}",
        f"trainer.output_dir={folder}/run",
        "model.dtype=float32",
        "rollout=transformers",
        "rollout.n=3",
        "rollout.max_tokens=6",
        "reward.functions=[]",
        "algorithm.kl_coef=0",
        "actor.lr=1e-3",
        "actor.gradient_checkpointing=false",
    ]


def interrupt_next_job(monkeypatch, has_started):
    """As Ctrl-C does, just before or just after the job is handed to the driver's loop."""
    start, interrupted = Job.start, []

    def interrupting(job):
        if interrupted or has_started:
            start(job)
        if not interrupted:
            interrupted.append(job)
            raise KeyboardInterrupt

    monkeypatch.setattr(Job, "start", interrupting)
    return interrupted


def squared(log_probs, old_log_probs, advantages, mask):
    return advantages * log_probs.square()


def assert_two_calls_add_up(session, model, recorded_gradients):
    """The calls differ in their rows, their kind of advantage, their loss and their aggregation."""
    oracle, rng = Oracle(model), np.random.default_rng(0)
    rows = mixed_rows("image")
    for _ in range(2):  # The second step shows that the first left no gradient behind.
        groups, losses = session.sample(rows), [[], []]
        for number, (row, group) in enumerate(zip(rows, groups, strict=True)):
            for episode in group.episodes:
                log_probs = oracle.log_probs(row, torch.tensor(episode.ids))
                if number < 2:
                    episode.advantage = rng.normal()
                    losses[0].append(-episode.advantage * (log_probs - log_probs.detach()).exp())
                else:
                    episode.advantage = (rng.normal(size=sum(episode.sampled)) / 100).tolist()
                    losses[1].append(torch.tensor(episode.advantage) * log_probs.square())
        expected = [torch.cat(losses[0]).mean(), torch.cat(losses[1]).sum()]
        found = [session.forward_backward(groups[:2])]
        session.log_probs(session.sample(rows[:1]))  # Other work may come between the calls.
        found.append(session.forward_backward(groups[2:], squared, "sum"))
        metrics = session.optim_step(lr=0)

        oracle.model.zero_grad()
        sum(expected).backward()
        wanted, given = gradients(oracle.model), recorded_gradients()
        error = relative_error({name: given[name] for name in wanted}, wanted)
        print(f"The gradients differ by {error:.1e}")
        assert error < 1e-4
        norm = torch.cat([gradient.flatten() for gradient in wanted.values()]).norm()
        assert abs(metrics["grad_norm"] / norm - 1) < 1e-4
        assert np.allclose([call["loss"] for call in found], [v.item() for v in expected], 1e-4)


def recorded_by(workers):
    """For engines that keep their gradients, as `RecordingFsdp` does."""
    return ray.get(workers[0].call.remote(RecordingFsdp.gradients.__name__))
