"""Hosts on one machine, each with its own network, name, processes, /tmp/ray and /dev/shm.

Veth pairs link them to a switch, in a namespace that has no route out.
"""

import json
import secrets
import subprocess
import time
from pathlib import Path

import psutil

from tests.conftest import ROOT
from tests.processes import MADE_UP_GPUS, environment, shell

# Ray 2.61 looks for its route to a public DNS server even when it is given its address. As a
# sitecustomize, this answers that question with the address that the route would have.
OWN_ADDRESS = """
import os, sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(name, path, target=None):
        if name == "ray._common.network_utils":
            spec = PathFinder.find_spec(name, path)
            run = spec.loader.exec_module

            def exec_module(module):
                run(module)
                module.node_ip_address_from_perspective = lambda *_: os.environ["OWN_ADDRESS"]

            spec.loader.exec_module = exec_module
            return spec

sys.meta_path.insert(0, Finder)
"""
BOOT = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
mkdir -p /tmp/ray
mount --bind "$2/ray" /tmp/ray
mount -t tmpfs shm /dev/shm
ip link set lo up
"""
OWN = ["--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
DASHBOARD = "http://127.0.0.1:8265"


def obstacle():
    """Why this machine can't make hosts."""
    script = "ip link add name switch type bridge && ip link add name one type veth peer name two"
    try:
        done = subprocess.run(["unshare", *OWN, "sh", "-c", script], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return done.stderr.strip() if done.returncode else None


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def _hold(unshare, script, *arguments):
    """A process that keeps new namespaces until its input closes, as it does if the tests die."""
    command = [*unshare, "sh", "-ec", f"{script}\necho up; exec cat", "sh", *arguments]
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline() == b"up\n"
    return holder


class Host:
    def __init__(self, network, number):
        self.name, self.address = f"host{number}", f"10.77.0.{number}"
        self.home = home = network.folder / self.name
        (home / "ray").mkdir(parents=True)
        (home / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")  # Ubuntu's.
        (home / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # As in the image.
        (home / "sitecustomize.py").write_text(OWN_ADDRESS)
        (home / "rlvlm").symlink_to(ROOT / "rlvlm")  # This checkout, whichever one is installed.
        self.environment = environment(**MADE_UP_GPUS) | {
            "HOME": str(home),
            "PYTHONPATH": str(home),
            "OWN_ADDRESS": self.address,
            "RAY_ADDRESS": DASHBOARD,
            "RAY_AUTH_TOKEN": network.token,
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            "RAY_health_check_period_ms": "500",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        self.holder = _hold([*network.inside, "unshare", *OWN], BOOT, self.name, home)
        (self.init,) = psutil.Process(self.holder.pid).children()
        pair = f"name {self.name} up master switch type veth peer name eth0 netns {self.init.pid}"
        shell(*network.inside, "ip", "link", "add", *pair.split())
        up = f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up"
        assert self.run("sh", "-c", up).wait() == 0

    def run(self, *command, folder="/", env=None, output=None):
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--uts", "--mount", "--pid"]
        enter += ["env", f"--chdir={folder}"]
        env = self.environment | (env or {})
        return subprocess.Popen([*enter, *command], env=env, stdout=output, stderr=output)

    def start_ray(self, *role, tries=3):
        """By the image's entrypoint."""
        options = [f"--node-ip-address={self.address}", "--num-cpus=1"]
        options += ["--object-store-memory=100000000"]
        with (log := self.home / "ray.log").open("w") as output:
            node = self.run(ROOT / "docker/entrypoint.sh", *role, *options, output=output)
        until(lambda: "--block" in log.read_text() or node.poll() is not None)
        # Ray's own abort on a busy machine, after which compose.yaml also starts a node again.
        errors = "".join(map(Path.read_text, self.home.glob("ray/session_2*/logs/raylet*.err")))
        if node.poll() is not None and tries > 1 and "Timed out waiting for file" in errors:
            return self.start_ray(*role, tries=tries - 1)
        assert node.poll() is None, log.read_text()
        return self

    def power_off(self):
        """Its first process ends, and the kernel kills all the others."""
        self.holder.communicate()


class Network:
    def __init__(self, folder):
        self.folder, self.token, self.hosts = folder, secrets.token_hex(32), []
        self.holder = _hold(["unshare", "--net"], "ip link add name switch up type bridge")
        self.inside = ["nsenter", f"--target={self.holder.pid}", "--net"]

    def add_node(self, gpus=1, **resources):
        """A new host, with a Ray node. The first is the head. Its GPUs are only declared."""
        self.hosts.append(host := Host(self, len(self.hosts) + 1))
        head = self.hosts[0]
        role = ["head"] if host is head else ["worker", f"{head.address}:6379"]
        return host.start_ray(*role, f"--num-gpus={gpus}", f"--resources={json.dumps(resources)}")

    def wait_for_nodes(self, count):
        """Until Ray takes that many to be alive."""

        def alive():
            command = "ray list nodes --filter state=ALIVE --format json"
            with (listing := self.folder / "nodes.json").open("w") as output:
                assert self.hosts[0].run(*command.split(), output=output).wait() == 0
            return listing.read_text().count('"ALIVE"')

        until(lambda: alive() == count)

    def close(self):
        for host in self.hosts:
            if host.holder.returncode is None:
                host.power_off()
        self.holder.communicate()
