"""`rlvlm eval`: accuracy and pass@k on `data.val`, per data source."""

import json
import math
from collections import defaultdict
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from rlvlm.console import say, warn
from rlvlm.env.loading import FromPython
from rlvlm.errors import UserError
from rlvlm.progress import doing
from rlvlm.rewards.extras import StepInfo
from rlvlm.rewards.loading import Functions
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import open_inputs
from rlvlm.trainer.logs.completions import graded_part, means
from rlvlm.trainer.playing.starting import start_player
from rlvlm.trainer.run.validation import by_source, validate
from rlvlm.trainer.storage.failures import FailureLog
from rlvlm.trainer.storage.folder import claimed_folder, replace_text, write_settings

Z_95 = 1.959964


def run(
    settings: Settings,
    val_data: Any = None,
    rewards: Functions = None,
    env: FromPython | None = None,
) -> dict[str, Any]:
    """Gives what `results.json` holds."""
    (env := env or FromPython()).name_in(settings.env)
    given = {"data.val": settings.data.val if val_data is None else val_data}
    with doing("evaluating"), ExitStack() as cleanup:
        root = cleanup.enter_context(claimed_folder(settings, "eval"))
        # The results get a new folder, so that they can sit beside a run and earlier results.
        names = ("eval" if not count else f"eval-{count + 1}" for count in range(10**6))
        folder = next(root / name for name in names if not (root / name).exists())
        inputs = open_inputs(settings, given, folder, cleanup, rewards, env)
        inputs.scan(settings.check.scan_s)
        inputs.settle_rewards()
        val = settings.rollout.val
        say(f"Sampling: rollout.val.n={val.n}, rollout.val.temperature={val.temperature:g}")
        # The actor only reads the weights, in any layout that transformers knows.
        player = start_player(settings, inputs, cleanup, trains=False)
        player.on_failures = FailureLog(folder).add
        validate(player, folder / "completions.jsonl", StepInfo())
        write_settings(settings, folder)
    sources = by_source(folder / "completions.jsonl")
    everything = [line for lines in sources.values() for line in lines]
    if all(line.get("env", {}).get("failure") for line in everything):
        first = everything[0]
        raise UserError(f"Every episode failed. Row {first['row']}: {first['env']['failure']}")
    part = graded_part({n for line in everything for n in line["reward_parts"]}, settings.eval)
    results: dict[str, Any] = {
        "graded_by": part or "reward",
        "overall": summarise(everything, part, settings.eval.threshold),
        "sources": {n: summarise(s, part, settings.eval.threshold) for n, s in sources.items()},
    }
    replace_text(folder / "results.json", [json.dumps(results, indent=2), "\n"])
    say(f"Correct means {results['graded_by']} ≥ {settings.eval.threshold:g}; intervals are 95%.")
    for name, result in [("overall", results["overall"]), *results["sources"].items()]:
        if name == "overall" or len(sources) > 1:
            say(f"{name}: {_describe(result)}")
    if unscored := results["overall"]["unscored"]:
        warn(f"{unscored} completions got no score, and count as wrong.")
    if failed := results["overall"]["failed"]:
        warn(f"{failed} completions made their environment or a reward fail, and count as wrong.")
    say(f"The results and every completion are in {folder}")
    return json.loads((folder / "results.json").read_bytes())


def summarise(lines: list[dict[str, Any]], part: str | None, threshold: float) -> dict[str, Any]:
    scores = [line["reward_parts"].get(part) if part else line["reward"] for line in lines]
    groups = defaultdict(list)
    for line, score in zip(lines, scores, strict=True):
        reached = score is not None and score >= threshold
        groups[line["row"]].append(reached and not line.get("failed"))
    n = len(lines) // len(groups)

    def estimate(k: int) -> dict[str, float]:
        value = fmean(pass_at(k, n, sum(group)) for group in groups.values())
        low, high = wilson_interval(value, len(groups))
        return {"value": value, "low": low, "high": high}

    found = means(lines)
    reward, names = found["reward"], dict.fromkeys(n for x in lines for n in x["reward_parts"])
    return {
        "prompts": len(groups),
        "reward": None if math.isnan(reward) else reward,
        "reward_parts": {name: found.get(f"reward/{name}") for name in names},
        "unscored": scores.count(None),
        "failed": sum(line.get("failed") is not None for line in lines),
        "accuracy": estimate(1),
        "pass@k": {k: estimate(k) for k in sorted({n, *(2**i for i in range(n.bit_length()))})},
    }


def pass_at(k: int, n: int, correct: int) -> float:
    """The chance that k of the n completions hold a correct one (Chen et al. 2021)."""
    return 1 - math.comb(n - correct, k) / math.comb(n, k)


def wilson_interval(share: float, prompts: int) -> tuple[float, float]:
    """Over prompts, since one prompt's completions are not independent."""
    spread = Z_95**2 / prompts
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = ((share + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def _describe(result: dict[str, Any]) -> str:
    estimates = {"accuracy": result["accuracy"]}
    estimates |= {f"pass@{k}": estimate for k, estimate in result["pass@k"].items() if k > 1}
    shown = [f"{n} {e['value']:.3f} ({e['low']:.3f}-{e['high']:.3f})" for n, e in estimates.items()]
    text = ", ".join([f"{result['prompts']} prompts", f"reward {_mean(result['reward'])}", *shown])
    parts = ", ".join(f"{name} {_mean(mean)}" for name, mean in result["reward_parts"].items())
    return f"{text}\n  Mean of each reward part: {parts or 'none'}"


def _mean(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
