"""Jobs whose environments are on a host without GPUs, which is lost."""

import time
from pathlib import Path

import pytest

from tests import agent_programs
from tests.hosts import Network, obstacle
from tests.jobs import Job
from tests.runs import comparable, metrics, rollouts

pytestmark = [pytest.mark.slow, pytest.mark.extra]

# Two such images are too large for Ray to put in a reply, so they stay in their node's store. Since
# each `reset` differs, the actor also gets pixels that the rollout has never fetched.
SCREENS = """
import os, pathlib, random, socket, time
from PIL import Image

if pathlib.Path(NOTES, f"die_on_{socket.gethostname()}").exists():
    pathlib.Path(NOTES, "held").touch()
    os._exit(1)

def screens():
    return [Image.frombytes("RGB", (64, 64), random.randbytes(64 * 64 * 3)) for _ in range(2)]

class Screens:
    def reset(self):
        self.turns = 0
        return screens()

    def step(self, text):
        notes, self.turns = pathlib.Path(NOTES), self.turns + 1
        (notes / f"{socket.gethostname()}.env").touch()
        if self.turns == 2 and (notes / "step_2").exists():
            while (notes / "hold_episodes").exists():
                (notes / "held").touch()
                time.sleep(0.1)
        return screens(), len(text) % 3, False
"""
# The driver notes each step's start and the last actor and data worker. It can be held before it
# starts the hosts, and in the second step before pixels are copied or once it has the groups.
DRIVER = """
import asyncio
from rlvlm.trainer.playing.player import Player
from rlvlm.workers.data.client import DataClient
from rlvlm.workers.user_code.hosts import Hosts

notes = pathlib.Path(os.environ["NOTES"])

async def wait_while(name, step=2):
    while (not step or (notes / f"step_{step}").exists()) and (notes / name).exists():
        (notes / "held").touch()
        await asyncio.sleep(0.1)

async def copying(*args, copied_from=DataClient._copied_from):
    await wait_while("hold_copies")
    return await copied_from(*args)

async def holding(player, groups, options, *args, play_batch=Player.play_batch):
    (notes / f"step_{options.step_info.step}").touch()
    for client in (player.roles.actor, player.roles.data):
        if process := client.process(-1):
            (notes / f"{client.name}.pid").write_text(str(process.pid))
    played = await play_batch(player, groups, options, *args)
    await wait_while("hold_update")
    return played

async def starting(hosts, start=Hosts.start):
    await wait_while("hold_start", step=0)
    await start(hosts)

Player.play_batch, DataClient._copied_from, Hosts.start = holding, copying, starting
"""
BROWSER = "env.resources={browser:1}"
STEPS = 3


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(f"Hosts need root, iproute2 and namespaces: {reason}")
    made = Network(tmp_path_factory.mktemp("hosts"))
    try:
        made.add_node()
        yield made
    finally:
        made.close()


@pytest.fixture
def cpu_node(network, tmp_path):
    """It has no GPU, and doesn't see the run's folder."""
    node = network.add_node(gpus=0, browser=3)
    (tmp_path / "run").mkdir()
    assert node.run("mount", "-t", "tmpfs", "hidden", tmp_path / "run").wait() == 0
    yield node
    for host in network.hosts[1:]:
        if host.holder.returncode is None:
            host.power_off()
    network.wait_for_nodes(1)  # Or the next job would lose a host on one that has gone.


def start_job(network, tiny, folder, *overrides):
    (folder / "project").mkdir()
    (folder / "project/screens.py").write_text(f"NOTES = {str(folder)!r}\n{SCREENS}")
    run = ["env.factory=screens.py:Screens", "env.max_turns=3", f"trainer.steps={STEPS}"]
    run += ["rollout.engine_kwargs.max_num_seqs=1", "trainer.save_every=0"]
    return Job(network, tiny("qwen3_vl"), folder, *run, *overrides, more=DRIVER)


@pytest.fixture(scope="module")
def unbroken(network, tiny, tmp_path_factory):
    """With its environments in the driver."""
    start_job(network, tiny, folder := tmp_path_factory.mktemp("unbroken")).finish(STEPS)
    return folder / "run"


def counts_of(job, unbroken):
    """Lost hosts and replayed groups, of a job that must otherwise equal the unbroken one."""
    assert "Starting all workers again" not in job.finish(STEPS)
    lines = comparable(metrics(job.folder / "run"))
    lost_hosts = sum(line.pop("env/lost_hosts") for line in lines)
    replayed = sum(line.pop("env/replayed_groups") for line in lines)
    assert lines == comparable(metrics(unbroken))
    for step in range(1, STEPS + 1):
        assert rollouts(job.folder / "run", step) == rollouts(unbroken, step)
    return lost_hosts, replayed


def hosts_used(job):
    return {path.stem for path in job.folder.glob("*.env")}


def kill_worker(job, role, host):
    pid = (job.folder / f"{role}.pid").read_text()
    assert host.run("sh", "-c", f"kill -9 {pid}").wait() == 0


def test_episodes_that_lose_their_node_wait_for_another_with_its_resources(
    network, unbroken, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_episodes").touch()
    job = start_job(network, tiny, tmp_path, BROWSER)
    job.reach("held")
    cpu_node.power_off()
    (tmp_path / "hold_episodes").unlink()
    new = network.add_node(gpus=0, browser=1)

    assert counts_of(job, unbroken) == (1, 3)
    assert hosts_used(job) == {cpu_node.name, new.name}


def test_a_node_that_goes_as_the_run_starts_is_replaced(
    network, unbroken, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_start").touch()
    job = start_job(network, tiny, tmp_path, BROWSER)
    job.reach("held")
    cpu_node.power_off()
    (tmp_path / "hold_start").unlink()
    new = network.add_node(gpus=0, browser=1)

    assert counts_of(job, unbroken) == (1, 0) and hosts_used(job) == {new.name}


def test_a_node_that_shuts_down_while_the_environment_loads_is_replaced(
    network, unbroken, cpu_node, tiny, tmp_path
):
    (tmp_path / f"die_on_{cpu_node.name}").touch()
    job = start_job(network, tiny, tmp_path, BROWSER)
    job.reach("held")
    time.sleep(1)  # The driver hears of the process's death first.
    cpu_node.power_off()
    new = network.add_node(gpus=0, browser=1)

    assert counts_of(job, unbroken) == (1, 0) and hosts_used(job) == {new.name}
    assert "its process died" in job.log.read_text()


def test_groups_that_have_ended_outlive_their_node_and_later_ones_play_beside_the_gpu(
    network, unbroken, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_update").touch()
    job = start_job(network, tiny, tmp_path, "env.workers=1")
    job.reach("held")
    assert hosts_used(job) == {cpu_node.name}
    cpu_node.power_off()
    job.hear("Replacing the host")
    (tmp_path / "hold_update").unlink()

    assert counts_of(job, unbroken) == (1, 0)
    assert hosts_used(job) == {cpu_node.name, "host1"}


def test_pixels_that_are_lost_on_their_way_hold_up_no_data_worker(
    network, unbroken, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_copies").touch()
    job = start_job(network, tiny, tmp_path, "env.workers=1")
    job.reach("held")
    cpu_node.power_off()
    (tmp_path / "hold_copies").unlink()  # Before Ray knows, so the driver's data worker waits.

    assert counts_of(job, unbroken) == (1, 3)


def test_a_node_with_more_hosts_than_max_restarts_costs_its_groups_one_replay(
    network, unbroken, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_episodes").touch()
    job = start_job(network, tiny, tmp_path, BROWSER, "env.workers=3", "cluster.max_restarts=1")
    job.reach("held")
    cpu_node.power_off()
    (tmp_path / "hold_episodes").unlink()
    network.add_node(gpus=0, browser=1)  # It has room for only one of the three.

    assert counts_of(job, unbroken) == (3, 3)


def test_the_data_worker_of_a_node_with_only_environments_is_replaced(
    network, unbroken, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_episodes").touch()
    job = start_job(network, tiny, tmp_path, BROWSER)
    job.reach("held")
    kill_worker(job, "data", cpu_node)
    (tmp_path / "hold_episodes").unlink()

    assert counts_of(job, unbroken) == (1, 3) and hosts_used(job) == {cpu_node.name}


def test_a_run_that_restarts_while_its_environments_have_no_node_waits_for_one(
    network, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_update").touch()
    job = start_job(network, tiny, tmp_path, BROWSER)
    job.reach("held")
    cpu_node.power_off()
    job.hear(f"{cpu_node.address} has been marked dead")
    kill_worker(job, "actor", network.hosts[0])
    (tmp_path / "hold_update").unlink()
    job.hear("Writing to", times=2)
    new = network.add_node(gpus=0, browser=1)

    assert job.finish(STEPS).count("Starting all workers again") == 1
    assert hosts_used(job) == {cpu_node.name, new.name}


def test_a_run_with_no_node_left_for_its_environments_saves_and_says_so(
    network, cpu_node, tiny, tmp_path
):
    (tmp_path / "hold_episodes").touch()
    job = start_job(network, tiny, tmp_path, BROWSER, "cluster.wait_s=5")
    job.reach("held")
    cpu_node.power_off()

    assert job.process.wait(300) == 1
    said = " ".join(job.log.read_text().split())
    assert "no node could start one with env.resources={'browser': 1.0} in 5 s" in said
    assert (tmp_path / "run/checkpoints/step_000001").exists()


AGENT = """
def agent(prompt, seed, base_url, api_key, model):
    assert base_url.startswith("http://127.0.0.1:")
    pathlib.Path(NOTES, f"{socket.gethostname()}.env").touch()
    return play_game(prompt, seed, base_url, api_key, model, keeps=2)
"""


def test_agents_on_another_node_call_its_own_endpoint(network, cpu_node, tiny, tmp_path):
    source = f"import pathlib, socket\n{Path(agent_programs.__file__).read_text()}{AGENT}"
    jobs = []
    for folder, more in ((tmp_path / "in_driver", []), (tmp_path, [BROWSER])):
        (folder / "project").mkdir(parents=True)
        (folder / "project/mine.py").write_text(f"NOTES = {str(folder)!r}\n{source}")
        run = ["env.agent=mine.py:agent", f"trainer.steps={STEPS}", "trainer.save_every=0"]
        run += ["rollout.engine_kwargs.max_num_seqs=1", *more]
        jobs.append(Job(network, tiny("qwen3_vl"), folder, *run))
        jobs[-1].finish(STEPS)

    assert counts_of(jobs[1], tmp_path / "in_driver/run") == (0, 0)
    assert [*map(hosts_used, jobs)] == [{network.hosts[0].name}, {cpu_node.name}]
