"""Starts the workers for `eval` and `check`, which have no checkpoint to restart from."""

from contextlib import ExitStack
from pathlib import Path

from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.playing.player import Player
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.runtime.survey import Cluster
from rlvlm.workers.table import role_table


def start_player(settings: Settings, inputs: Inputs, cleanup: ExitStack, trains: bool) -> Player:
    cleanup.enter_context(connected())
    cluster = Cluster.survey(settings.cluster.wait_s)
    table = role_table(
        settings,
        inputs.spec,
        inputs.most_media(),
        cluster,
        trains,
        samples=not (trains and settings.algorithm.supervised),
        judges=inputs.scorer.served,
        loss_sources=inputs.algorithm_sources,
    )
    folder = Path(settings.trainer.output_dir) if settings.trainer.output_dir else None
    roles = Roles(table, cluster, settings, cleanup, folder=folder)
    roles.open(table, environments=inputs.env)
    wait(inputs.scorer.use_servers(roles.judges))
    return Player(settings, inputs, roles)
