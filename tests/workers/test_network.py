import os
from unittest import mock

import psutil
import pytest

from rlvlm.workers.runtime.network import use_address

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="The interface is named as on Linux.")
CHOSEN = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "VLLM_HOST_IP": "127.0.0.1"}


def settings_for(host, **own):
    with mock.patch.dict(os.environ, {"NCCL_CONF_FILE": os.devnull} | own, clear=True):
        use_address(host)
        return {name: os.environ[name] for name in CHOSEN if name in os.environ}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_every_library_gets_the_interface_of_rays_address(host):
    assert settings_for(host) == CHOSEN


@pytest.mark.parametrize("name", CHOSEN)
def test_a_users_own_setting_wins(name):
    assert settings_for("127.0.0.1", **{name: "mine"}) == CHOSEN | {name: "mine"}


def test_nccls_own_file_wins(tmp_path):
    (file := tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0\n")
    found = settings_for("127.0.0.1", NCCL_CONF_FILE=str(file))
    assert found.keys() == {"GLOO_SOCKET_IFNAME", "VLLM_HOST_IP"}


def test_an_address_that_no_interface_has_sets_nothing():
    assert settings_for("127.0.1.1") == {}
