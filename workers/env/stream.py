"""Plays a supply of groups that is too long to hold at once."""

from collections.abc import Generator, Iterator

from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.workers.env.groups import GroupPlay
from rlvlm.workers.env.player import Player
from rlvlm.workers.rollout.stream import room_for


def played(
    groups: Iterator[Group], sampling: Sampling, player: Player
) -> Generator[Group, None, None]:
    """Each group, as it ends. Closing it early abandons the rest."""
    rollout, plays = player.rollout, dict[GroupPlay, float]()
    try:
        while True:
            while sum(plays.values()) < len(rollout.workers) and (group := next(groups, None)):
                room = room_for(sampling, group.prompt, player.supervisor.placement.has_gpus)
                plays[GroupPlay(player, group, sampling)] = room
            if not plays:
                return
            with player.supervisor.timer.phase(rollout.name):
                player.advance()
            for play in [play for play in plays if play.done]:
                del plays[play]
                yield play.group
    finally:
        for play in plays:
            play.abandon()
