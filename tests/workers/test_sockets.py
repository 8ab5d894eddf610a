import pytest

from rlvlm.workers.runtime import sockets
from rlvlm.workers.runtime.sockets import short_path


@pytest.fixture
def parents(tmp_path, monkeypatch):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setattr(sockets, "_PARENTS", [tmp_path / "absent", *folders])
    return folders


def test_a_path_is_measured_in_bytes_and_its_link_is_used_again(tmp_path, parents):
    folder = tmp_path / "données"
    assert short_path(folder, len(bytes(folder))) == folder
    link = short_path(folder, len(str(folder)))
    assert link.parent == parents[0] and link.resolve(strict=True) == folder
    assert short_path(folder, 1) == link


def test_a_link_that_leads_elsewhere_is_not_used(tmp_path, parents):
    taken = short_path(tmp_path / "mine", 1)
    taken.unlink()
    taken.symlink_to(tmp_path)
    link = short_path(tmp_path / "mine", 1)
    assert link.parent == parents[1] and link.resolve() == tmp_path / "mine"
