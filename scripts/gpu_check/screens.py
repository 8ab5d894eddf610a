"""Times the update of an episode that forgets screenshots, as a tree and as a row for each turn."""

from dataclasses import replace

from rlvlm.episode import Episode, Group
from rlvlm.models.forward.made_up import as_another, ready_to_update
from rlvlm.settings.env import EnvSettings
from rlvlm.trainer.planning.episodes import Play, made_up_group
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.gpu_check.checks import Finding
from scripts.gpu_check.measuring import update_seconds

#: `env.keep_images` and `env.drop_images`.
WINDOWS = ((4, 1), (6, 4))


def time_screens(engine: FsdpEngine, tiny: bool) -> Finding:
    turns, turn, screenshot = (8, 2, 21) if tiny else (12, 16, 1040)
    print(f"\nAn episode of {turns} turns, each after a screenshot of about {screenshot} tokens.")
    found = []
    for keep, drop in WINDOWS[: 1 if tiny else None]:
        env = EnvSettings(max_turns=turns, keep_images=keep, drop_images=drop)
        play = Play(env, turn, screenshot, 2**15)
        group = made_up_group(engine.spec, engine.setup.dtype, screenshot, 1, play)
        batches = ready_to_update([group]), ready_to_update(a_row_for_each_turn(group))
        tree, rows = (update_seconds(engine, batch) for batch in batches)
        print(f"keep {keep}, drop {drop}: {tree:.2f} s as a tree, {rows:.2f} s as rows", flush=True)
        found.append(f"{rows / tree:.2f}")
    return f"the tree is {' and '.join(found)} times as fast as a row for each turn", True


def a_row_for_each_turn(group: Group) -> list[Group]:
    """The same engine packs them with no padding, but none shares a token or an image."""
    rows = []
    for context, turn in group.episodes[0].calls(group.prompt):
        seen = [as_another(segment) for segment in context]
        episode = Episode([turn], advantage=1.0, contexts={0: seen})
        rows.append(replace(group, prompt=seen[0], episodes=[episode]))
    return rows
