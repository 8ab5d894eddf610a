"""`rlvlm check`: proves the settings, every row, the rewards and the engines, without training."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from rlvlm.console import say, warn
from rlvlm.errors import TrainingError, UserError
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.datasets import Dataset, modality
from rlvlm.trainer.inputs.preflight import Inputs, open_inputs, require_answers
from rlvlm.trainer.run.folder import claimed_folder, write_lines
from rlvlm.trainer.run.guards import check_mismatch, mismatch_limit
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.team import Team, start_team
from rlvlm.workers.rewards.scorer import Group

REWARDED_ROWS = 8
SAMPLED_TOKENS = 16
TRIAL_RATES = (1e-5, 1e-4, 1e-3, 1e-2)


def run(settings: Settings) -> Path:
    sources = {"data.train": settings.data.train, "data.val": settings.data.val}
    sources = {key: source for key, source in sources.items() if source is not None}
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(claimed_folder(settings, "check"))
        inputs = open_inputs(settings, sources or {"data.train": None}, folder, cleanup)
        groups: list[Group] = []
        for dataset, name in zip(inputs.data.values(), ("rows", "rows_val"), strict=False):
            path = folder / f"{name}.jsonl"
            _refuse_foreign_file(path)
            write_lines(path, _measure(dataset, inputs, groups))
            say(f"  Each row, as the model sees it, is in {path}")
        inputs.settle_bad_rows()
        require_answers(inputs, settings.reward.functions)
        _call_rewards(inputs, groups)
        if settings.check.engines:
            _compare_engines(settings, inputs, start_team(settings, inputs, cleanup))
    say("All checks passed.", "bold")
    return folder


def _refuse_foreign_file(path: Path) -> None:
    """The user's own data may well be called rows.jsonl."""
    if path.exists():
        with path.open("rb") as file:
            first = file.readline()
        if first and not (first.startswith(b'{"row": ') and b'"prompt_tokens": ' in first):
            raise UserError(f"{path} would be overwritten. Choose another trainer.output_dir.")


def _measure(dataset: Dataset, inputs: Inputs, groups: list[Group]) -> Iterator[dict[str, Any]]:
    """Yields each good row's line, and adds the first few to `groups` for the rewards."""
    lengths: Counter[int] = Counter()
    for row, prompt in dataset.scan(inputs.encoder, math.inf):
        lengths[len(prompt.ids)] += 1
        if lengths.total() <= REWARDED_ROWS:
            texts = [str(row.answer), "I don't know."]
            ids = inputs.spec.tokenizer(texts, add_special_tokens=False)["input_ids"]
            groups.append(Group(row.index, row.prompt, texts, ids, prompt.about.columns))
        yield {
            "row": row.index,
            "prompt": prompt.about.text,
            "prompt_tokens": len(prompt.ids),
            "answer": row.answer,
            "modality": modality(row),
        }
    if lengths:
        ordered = sorted(lengths)
        below = dict(zip(ordered, accumulate(lengths[n] for n in ordered), strict=True))
        median = next(n for n in ordered if 2 * below[n] >= lengths.total())
        say(f"  Prompt tokens: least {ordered[0]}, median {median}, most {ordered[-1]}")
    if unanswered := lengths.total() - dataset.answered:
        warn(f"{unanswered} rows of {dataset.key} have no answer. Is data.columns.answer needed?")


def _call_rewards(inputs: Inputs, groups: list[Group]) -> None:
    scores = inputs.rewards.scorer.score(groups)
    for index, completion in enumerate(("each row's own answer", '"I don\'t know."')):
        shown = ["none" if row[index] is None else f"{row[index]:g}" for row in scores.total]
        say(f"Rewards for {completion}: {', '.join(shown)}")
    if scores.problems:
        raise UserError("\n".join(scores.problems))


def _compare_engines(settings: Settings, inputs: Inputs, team: Team) -> None:
    """Compares rollout and actor, moves every weight, syncs, and compares them again."""
    kinds, prompts = [], []
    for dataset in inputs.data.values():
        for kind, rows in dataset.examples.items():
            stream = PromptStream(dataset, [(0, row) for row in rows], team.preparers, len(rows))
            if kind not in kinds:
                kinds.append(kind)
                prompts.append(stream.take(settings.trainer.seed))
    limit = min(SAMPLED_TOKENS, settings.rollout.max_tokens)
    sampling = replace(settings.rollout.train_sampling, n=2, max_tokens=limit, top_p=1.0, top_k=0)

    def compare(moment: str) -> list[TensorDict]:
        batches = [team.generate(batch, sampling) for batch in prompts]
        gaps = [_gap(batch, team) for batch in batches]
        shown = ", ".join(f"{kind} {gap:.1e}" for kind, gap in zip(kinds, gaps, strict=True))
        say(f"Mismatch {moment}: {shown}")
        if not all(map(math.isfinite, gaps)):
            raise TrainingError("An engine gave non-finite log-probs. Try model.dtype=float32.")
        check_mismatch(max(gaps), settings, team.dtype)
        return batches

    batches = compare("at the start")
    for lr in TRIAL_RATES:  # Until stale weights would stand out from rounding.
        for batch in batches:
            batch["advantages"] = -torch.ones_like(batch["completion_lengths"], dtype=torch.float64)
            team.update(team.with_ref_log_probs(batch), lr, limit, seed=0)
        moved = max(_gap(batch, team) for batch in batches)
        if moved > 2 * (mismatch_limit(settings, team.dtype) or 0):
            break
    else:
        warn("Trial updates barely changed the model, so the sync is not proven.")
    say(f"Trial updates moved the actor's log-probs by {moved:.1e}.")
    team.sync()
    compare("after syncing the changed weights")


def _gap(batch: TensorDict, team: Team) -> float:
    log_probs = team.actor_for("actor").log_probs(batch)
    return float((log_probs - batch["rollout_log_probs"].values()).abs().mean())
