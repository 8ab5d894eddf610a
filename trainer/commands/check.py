"""`rlvlm check`: proves the settings, every row, the rewards and the engines, without training."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median_low
from typing import Any

from tensordict import TensorDict

from rlvlm.batch import collate, set_tokens
from rlvlm.console import say, warn
from rlvlm.episode import Group
from rlvlm.errors import TrainingError, UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.settings import Settings
from rlvlm.trainer.commands.check_episode import play_one
from rlvlm.trainer.inputs.datasets import Dataset, modality
from rlvlm.trainer.inputs.preflight import Inputs, open_inputs
from rlvlm.trainer.run.folder import claimed_folder, write_lines
from rlvlm.trainer.run.guards import Guards
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.sources.round import start_round
from rlvlm.workers.rewards.scorer import Scores
from rlvlm.workers.roles import Roles, start_roles

REWARDED_ROWS = 8
SAMPLED_TOKENS = 16
NONSENSE = "I don't know."
#: The forms in which a reward may want its answer.
LAYOUTS: tuple[str, ...] = (
    "{}",
    "<think>So.</think> <answer>{}</answer>",
    r"<think>So.</think> \boxed{{{}}}",
)
LAYOUTS += ("#### {}", "Answer: {}")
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
        inputs.require_answers()
        if inputs.scorer.rewards and not (inputs.env and inputs.env.keeps_copies):
            _call_rewards(inputs, groups)
        if settings.check.engines:
            roles = start_roles(
                settings, inputs.spec, inputs.most_media(), cleanup, True, inputs.env
            )
            if roles.player:
                play_one(settings, inputs, roles)
            _compare_engines(settings, inputs, roles)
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
    for row, group in dataset.scan(inputs.encoder, math.inf):
        lengths[len(group.prompt.ids)] += 1
        if lengths.total() <= REWARDED_ROWS:
            groups.append(group)
        yield {
            "row": row.index,
            "prompt": group.prompt.text,
            "prompt_tokens": len(group.prompt.ids),
            "answer": row.answer,
            "modality": modality(row),
        }
    if lengths:
        median = median_low(lengths.elements())
        say(f"  Prompt tokens: least {min(lengths)}, median {median}, most {max(lengths)}")
    if inputs.scorer.rewards and (unanswered := lengths.total() - dataset.answered):
        warn(f"{unanswered} rows of {dataset.key} have no answer. Is data.columns.answer needed?")


def _call_rewards(inputs: Inputs, groups: list[Group]) -> None:
    def score(layout: str) -> Scores:
        requests = []
        for group in groups:
            texts = [layout.format(text) for text in (group.columns["answer"], NONSENSE)]
            ids = inputs.spec.tokenizer(texts, add_special_tokens=False)["input_ids"]
            # These texts are whole replies, so nothing comes before them.
            columns = group.columns | dict.fromkeys(
                group.columns.keys() & {"completion_prefix"}, ""
            )
            requests.append(
                RewardRequest(group.row, group.data_prompt, texts, ids, columns, group.image_paths)
            )
        return inputs.scorer.score(requests, forgiving=layout != LAYOUTS[0])

    scores = score(LAYOUTS[0])
    for index, completion in enumerate(("each row's own answer", f'"{NONSENSE}"')):
        shown = ["none" if row[index] is None else f"{row[index]:g}" for row in scores.total]
        say(f"Rewards for {completion}: {', '.join(shown)}")
    if scores.problems:
        raise UserError("\n".join(scores.problems))
    blind = [reward.name for reward in inputs.scorer.rewards if reward.source != "format"]
    for layout in LAYOUTS:
        if blind:
            parts = (scores if layout == LAYOUTS[0] else score(layout)).parts
            blind = [name for name in blind if all(own == other for own, other in parts[name])]
    for name in blind:
        warn(
            f'The reward {name} scores each row\'s own answer and "{NONSENSE}" alike, bare, boxed '
            "or tagged. If it should judge the answer, look at its convention and its columns."
        )


def _compare_engines(settings: Settings, inputs: Inputs, roles: Roles) -> None:
    """Compares rollout and actor, moves every weight, syncs, and compares them again."""
    prompts: dict[str, tuple[Dataset, list[tuple[int, int]]]] = {}
    for dataset in inputs.data.values():
        for kind, rows in dataset.examples.items():
            prompts.setdefault(kind, (dataset, [(0, row) for row in rows]))
    limit = min(SAMPLED_TOKENS, settings.rollout.max_tokens)
    sampling = replace(settings.rollout.train_sampling, n=2, max_tokens=limit, top_p=1.0, top_k=0)
    guards = Guards(settings.trainer, roles.actor)

    def gap(batch: TensorDict) -> float:
        gaps = roles.actor.log_probs(batch) - batch["rollout_log_probs"].values()
        return float(gaps[batch["sampled"].values()].abs().mean())

    def compare(moment: str) -> list[TensorDict]:
        batches = []
        for dataset, order in prompts.values():
            groups = PromptStream(dataset, order, roles, len(order), settings.trainer.seed).take()
            list(start_round(groups, sampling, roles.player or roles.rollout).sampled())
            batches.append(collate(groups))
        gaps = [gap(batch) for batch in batches]
        shown = ", ".join(f"{kind} {gap:.1e}" for kind, gap in zip(prompts, gaps, strict=True))
        say(f"Mismatch {moment}: {shown}")
        if not all(map(math.isfinite, gaps)):
            raise TrainingError("An engine gave non-finite log-probs. Try model.dtype=float32.")
        guards.check_mismatch(max(gaps))
        return batches

    batches = compare("at the start")
    for lr in TRIAL_RATES:  # The rate rises until stale weights would stand out from rounding.
        for batch in batches:
            set_tokens(batch, "advantages", -batch["sampled"].values().float())
            roles.actor.update(roles.with_log_probs(batch), lr)
        moved = max(map(gap, batches))
        if moved > 2 * (guards.max_mismatch or 0):
            break
    else:
        warn("Trial updates barely changed the model, so the sync is not proven.")
    say(f"Trial updates moved the actor's log-probs by {moved:.1e}.")
    roles.rollout.load_weights()
    compare("after syncing the changed weights")
