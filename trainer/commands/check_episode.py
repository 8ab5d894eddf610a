"""The part of `rlvlm check` that plays an episode, and prints it as the model sees it."""

from dataclasses import replace

from rlvlm.console import say
from rlvlm.episode import Group, Segment, shared_segments
from rlvlm.errors import UserError
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.logs.calls import tokens_fed_again, views
from rlvlm.trainer.playing.player import Player, PlayOptions
from rlvlm.trainer.playing.scoring import require_an_episode
from rlvlm.trainer.sources.prompts import PromptStream, row_order
from rlvlm.workers.runtime.event_loop import wait


def play_one(player: Player) -> None:
    settings, inputs = player.settings, player.inputs
    data = next(iter(inputs.data.values()))
    prompts = PromptStream(data, row_order(len(data.rows), 1, None), player.roles.data, 1)
    groups = [drawn.seeded(settings.trainer.seed) for drawn in wait(prompts.take())]
    options = PlayOptions(replace(settings.rollout.train_sampling, n=1))
    (group,) = wait(player.play_batch(groups, options))
    require_an_episode(groups)
    (episode,) = group.episodes
    show_episode(group, inputs)
    assert episode.record
    if episode.record.close_failure:
        raise UserError(f"The environment failed in {episode.record.close_failure}")
    if episode.record.agent:
        _show_rewrites(group, episode.record.agent.rewrites)
    parts = ", ".join(f"{name} {value}" for name, value in episode.reward_parts.items())
    cut = ", cut at a token limit" if episode.truncated else ""
    facts = f"turns: {episode.turns}{cut}; failed calls: {episode.record.errors}"
    say(f"--- {facts}; rewards: {parts or 'none'}", "bold")


def show_episode(group: Group, inputs: Inputs) -> None:
    say(
        f"An episode of row {group.row}, as the model sees it. Only its own turns are trained.",
        "bold",
    )
    episode, before = group.episodes[0], list[Segment]()
    calls = zip(episode.calls(group.prompt), views(group, episode), strict=True)
    for number, ((context, turn), view) in enumerate(calls, 1):
        same = shared_segments(before, context)
        if same < len(before):
            kept = sum(len(segment.ids) for segment in context[:same])
            say(
                f"--- turn {number} sees only the first {kept} tokens of that, and then this",
                "bold",
            )
        for place, segment in enumerate(context[same:], same):
            kind = "earlier reply" if segment.sampled else "observation" if place else "prompt"
            _show(kind, segment, inputs)
        if episode.contexts:
            images = ", ".join(map(str, view["images"])) or "none"
            say(f"--- turn {number} sees {view['tokens']} tokens; images: {images}", "bold")
        _show("model", turn, inputs)
        before = [*context, turn]


def _show_rewrites(group: Group, rewrites: dict[int, str]) -> None:
    costs = [*tokens_fed_again(group, group.episodes[0])]
    for number, rewrite in rewrites.items():
        cost = f"That costs {costs[number]} tokens"
        say(f"--- call {number + 1} rewrote the agent's history: {rewrite}. {cost}", "bold")
    if not rewrites:
        say("--- the agent only appended to its history", "bold")


def _show(kind: str, segment: Segment, inputs: Inputs) -> None:
    say(f"--- {kind}, {len(segment.ids)} tokens", "bold")
    say(inputs.spec.tokenizer.decode(segment.ids.tolist()) if segment.sampled else segment.text)
