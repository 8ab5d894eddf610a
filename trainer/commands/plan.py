"""`rlvlm plan`: says whether a run fits its GPUs, from the model's config alone."""

import json
import logging
import warnings
from contextlib import suppress
from typing import Any

import torch

from rlvlm.compat.fake_cuda import stand_in
from rlvlm.console import say
from rlvlm.errors import UserError
from rlvlm.models.forward.made_up import ConfigSpec
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.composition import as_overrides, overridden
from rlvlm.trainer.planning.estimate import GIB, Estimate, Estimator
from rlvlm.trainer.planning.remedies import Changes, remedies
from rlvlm.trainer.storage.folder import claimed_folder, replace_text
from rlvlm.workers.table import check_actor

#: Each change that is tried may take a dry run.
MOST_CHANGES = 8


def run(settings: Settings) -> dict[str, Any]:
    stand_in()
    logging.disable(logging.WARNING)  # What a worker would write to its own log.
    torch.set_num_threads(1)  # Its real tensors are small, and more threads would only wait.
    with claimed_folder(settings, "plan") as folder, warnings.catch_warnings(action="ignore"):
        check_actor(settings, spec := ConfigSpec(settings.model))
        estimator = Estimator(spec, lambda text: say(text, "dim"))
        _describe(found := estimator(settings), settings, spec)
        changes, enough = _search(estimator, settings, found)
        result = {
            "fits": not found.problems,
            "actor_peak_gib": round(found.usage["actor"].peak / GIB, 4),
            "rollout_kv_tokens": found.kv_tokens,
            "host_gib": round(found.host / GIB, 1),
            "suggested": as_overrides(changes),
            "suggested_fits": enough,
            "problems": list(found.problems.values()),
            "gpu_gib": {
                phase: {use: round(size / GIB, 4) for use, size in parts.items()}
                for phase, parts in found.phases.items()
            },
            "step_flop": found.flop,
        }
        replace_text(folder / "plan.json", [json.dumps(result, indent=1), "\n"])
    if found.problems:
        words = " ".join(as_overrides(changes))
        failed = f"These changes are not enough: {words}. " if changes else ""
        failed += "It needs larger GPUs, a smaller model or shorter sequences."
        say(f"It fits with: {words}" if enough else failed, "bold")
    say(f"Written to {folder / 'plan.json'}")
    return result


def _search(estimator: Estimator, given: Settings, found: Estimate) -> tuple[Changes, bool]:
    """Takes the first valid remedy, again and again. Gives the changes, and whether they fit."""
    settings, changes = given, Changes()
    for _ in range(MOST_CHANGES):
        for remedy in remedies(settings, found) if found.problems else ():
            # Small micro-batches are slow, and after another remedy they may not be needed.
            trial = {k: v for k, v in changes.items() if k != "actor.micro_batch_tokens"} | remedy
            with suppress(UserError):
                if overridden(settings, remedy) != settings:
                    check_actor(changed := overridden(given, trial), estimator.spec)
                    say(f"Trying {' '.join(as_overrides(trial))}")
                    settings, found, changes = changed, estimator(changed), trial
                    break
    return changes, not found.problems


def _describe(found: Estimate, settings: Settings, spec: ModelSpec) -> None:
    plan, workers = settings.plan, ", ".join(f"{n} {role}" for role, n in found.workers.items())
    say(f"\n{plan.nodes} × {plan.gpus} GPUs of {plan.gpu_gib:g} GiB", "bold")
    say(f"Workers, {settings.cluster.placement}: {workers}\nGiB on the fullest GPU:")
    for phase, parts in found.phases.items():
        uses = " + ".join(f"{use} {size / GIB:.1f}" for use, size in parts.items() if size)
        say(f"  {phase:<10}{sum(parts.values()) / GIB:6.1f} = {uses}")
    if "rollout" in found.workers:
        say(f"A rollout replica caches {found.kv_tokens:,} tokens.")
    say(f"A node needs {found.host / GIB:.0f} GiB of host memory.")
    flop = " + ".join(f"{phase} {count:.3g}" for phase, count in found.flop.items() if count)
    say(f"FLOP of a step in which every sequence reaches its limit: {flop}")
    notes = list(found.usage["actor"].notes)
    if spec.adapter.modalities() and not found.usage["actor"].pixels:
        notes.append(
            "This family's images can't be made up, so its tower's activations are missing."
        )
    if settings.env.is_used:
        keep = settings.env.keep_images
        window = "" if keep is None else f", and a turn sees at most {keep} of them"
        size = f"{settings.plan.observation_tokens:,} tokens (plan.observation_tokens)"
        notes.append(f"Each observation is taken to have {size}{window}.")
    if settings.actor.compile:
        notes.append("These figures are for layers that are not compiled.")
    for line in (*notes, *found.problems.values()):
        say(line)
    say("It does not fit." if found.problems else "It fits.", "bold")
