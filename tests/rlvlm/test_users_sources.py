from rlvlm.plugins.sources import read_sources


def test_a_package_that_pip_put_beside_the_users_files_is_not_theirs(tmp_path, monkeypatch):
    """As after `pip install --target`. It would be pickled by value with their functions."""
    files = {"mine.py": "import helper, theirs", "helper.py": "", "theirs.py": ""}
    files["theirs-1.0.dist-info/RECORD"] = "theirs.py,,\n"
    files["mine.egg-info/SOURCES.txt"] = "mine.py\nhelper.py\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert [*read_sources("mine")] == [str(tmp_path / "mine.py"), str(tmp_path / "helper.py")]
