"""`rlvlm check`: proves the settings, every row, the rewards and the engines, without training."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median_low
from typing import Any

from rlvlm.console import say, warn
from rlvlm.env.loading import FromPython
from rlvlm.episode import Group
from rlvlm.errors import UserError, naming
from rlvlm.progress import doing
from rlvlm.rewards.loading import Functions
from rlvlm.rewards.scores import Scores
from rlvlm.settings import Settings
from rlvlm.trainer.commands.check_engines import check_engines
from rlvlm.trainer.commands.check_episode import play_one, show_episode
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.inputs.made_up_completions import NONSENSE, first_accepted, made_up_request
from rlvlm.trainer.inputs.preflight import Inputs, open_inputs
from rlvlm.trainer.playing.starting import start_player
from rlvlm.trainer.run.best import require_known_metric
from rlvlm.trainer.run.callbacks import Callback, load_callbacks, name_callbacks
from rlvlm.trainer.storage.folder import claimed_folder
from rlvlm.workers.runtime.event_loop import wait

REWARDED_ROWS = 8
#: The forms in which a reward may want its answer.
LAYOUTS: tuple[str, ...] = (
    "{}",
    "<think>So.</think> <answer>{}</answer>",
    r"<think>So.</think> \boxed{{{}}}",
)
LAYOUTS += ("#### {}", "Answer: {}")


def run(
    settings: Settings,
    train_data: Any = None,
    val_data: Any = None,
    rewards: Functions = None,
    env: FromPython | None = None,
    callbacks: Sequence[Callback | str] | None = None,
) -> dict[str, Any]:
    (env := env or FromPython()).name_in(settings.env)
    name_callbacks(settings.trainer, callbacks)
    sources = {
        "data.train": settings.data.train if train_data is None else train_data,
        "data.val": settings.data.val if val_data is None else val_data,
    }
    sources = {key: source for key, source in sources.items() if source is not None}
    with doing("checking"), ExitStack() as cleanup:
        folder = cleanup.enter_context(claimed_folder(settings, "check"))
        inputs = open_inputs(
            settings, sources or {"data.train": None}, folder, cleanup, rewards, env
        )
        load_callbacks(settings.trainer, callbacks)
        groups: list[Group] = []
        results: dict[str, Any] = {"folder": str(folder), "data": {}, "rewards": {}, "mismatch": {}}
        for dataset, name in zip(inputs.data.values(), ("rows", "rows_val"), strict=False):
            path = folder / f"{name}.jsonl"
            _refuse_foreign_file(path)
            with naming(path), path.open("wb") as file:
                file.writelines(_measure(dataset, inputs, groups, results["data"]))
            if dataset.supervised or not settings.env.has_agent:
                say(f"  Each row, as the model sees it, is in {path}")
        inputs.settle_bad_rows()
        inputs.require_answers(settings.algorithm.uses_rewards)
        inputs.settle_rewards()
        if settings.trainer.best is not None and "data.val" in inputs.data:
            require_known_metric(settings, inputs)
        scored = [group for group in groups if not group.episodes]
        can_score = (
            scored and inputs.scorer.rewards and not (inputs.env and inputs.env.keeps_copies)
        )
        if can_score and not inputs.scorer.served:
            results["rewards"] = _call_rewards(inputs, scored)
        if settings.algorithm.supervised and groups[0].episodes:
            show_episode(groups[0], inputs)
        if settings.check.engines:
            player = start_player(settings, inputs, cleanup, trains=True)
            if can_score and player.roles.judges:
                results["rewards"] = _call_rewards(inputs, scored)
            if player.roles.env:
                play_one(player)
            results |= wait(check_engines(player))
        if inputs.scorer.served and not results["rewards"]:
            say("The rewards were not called, since their judge was not started.")
    say("All checks passed.", "bold")
    return results


def _refuse_foreign_file(path: Path) -> None:
    """The user's own data may well be called rows.jsonl."""
    if path.exists():
        with path.open("rb") as file:
            first = file.readline()
        if first and not (first.startswith(b'{"row": ') and b'"prompt_tokens": ' in first):
            raise UserError(f"{path} would be overwritten. Choose another trainer.output_dir.")


def _measure(
    dataset: Dataset, inputs: Inputs, groups: list[Group], facts: dict[str, Any]
) -> Iterator[bytes]:
    """Yields each good row's line. Adds the first few to `groups`, and a summary to `facts`."""
    lengths: Counter[int] = Counter()
    for index, found in dataset.scan(inputs.scanner, math.inf, measure=True):
        lengths[found.tokens] += 1
        if lengths.total() <= REWARDED_ROWS:
            row = dataset.rows[index]
            groups.append(replace(inputs.encoder.encode(row), full_row=row))
        yield f'{{"row": {index}, {found.line[1:]}'.encode()
    facts[dataset.key] = {"rows": len(dataset.rows), "modalities": dict(dataset.modalities)}
    facts[dataset.key] |= {
        "bad_rows": dict(dataset.bad),
        "most_prompt_tokens": max(lengths, default=0),
    }
    if any(lengths):
        median = median_low(lengths.elements())
        say(f"  Prompt tokens: least {min(lengths)}, median {median}, most {max(lengths)}")
    unanswered = 0 if dataset.supervised else lengths.total() - dataset.answered
    if inputs.scorer.rewards and unanswered:
        warn(f"{unanswered} rows of {dataset.key} have no answer. Is data.columns.answer needed?")


def _call_rewards(inputs: Inputs, groups: list[Group]) -> dict[str, list[float | None]]:
    def score(layout: str, answers: list[Any], is_validation: bool = True) -> Scores:
        requests = []
        for group, answer in zip(groups, answers, strict=True):
            texts = [layout.format(text) for text in (answer, NONSENSE)]
            requests.append(made_up_request(group, texts, inputs.spec.tokenizer, inputs.scorer))
        return wait(inputs.scorer.score_batch(requests, is_validation))

    whole = [group.columns["answer"] for group in groups]
    firsts = [*map(first_accepted, whole)]
    scores = score(LAYOUTS[0], firsts, is_validation=False)
    for index, completion in enumerate(("each row's own answer", f'"{NONSENSE}"')):
        shown = ["none" if row[index] is None else f"{row[index]:g}" for row in scores.total]
        say(f"Rewards for {completion}: {', '.join(shown)}")
    if scores.problems:
        raise UserError("\n".join(scores.problems))
    blind = [reward.name for reward in inputs.scorer.rewards if reward.source != "format"]
    # A user's reward may want all of a list.
    forms = [firsts] if firsts == whole else [firsts, whole]
    for number, (answers, layout) in enumerate(product(forms, LAYOUTS)):
        if blind:
            parts = (score(layout, answers) if number else scores).parts
            blind = [name for name in blind if all(right == wrong for right, wrong in parts[name])]
    for name in blind:
        warn(
            f'The reward {name} scores each row\'s own answer and "{NONSENSE}" alike, bare, boxed '
            "or tagged. If it should judge the answer, look at its convention and its columns."
        )
    return {name: [row[i] for row in scores.total] for i, name in enumerate(("answer", "nonsense"))}
