"""The manual, the settings and the layout agree with the code."""

import ast
import re
import shlex
from unittest import mock

import pytest

from rlvlm.settings import Settings
from rlvlm.trainer.commands import check, evaluate, train
from scripts.settings_page import entries, page
from tests.conftest import ROOT
from tests.runs import command

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in ("rlvlm", "workers", "trainer")
    for path in (ROOT / folder).rglob("*.py")
    if path == path.resolve()
}
KEYS = [key for key, _, _ in entries(Settings(), "")]
# What each of these runs is an rlvlm command.
LAUNCHERS = r"(?:\brlvlm|scripts/submit) (?=(?:train|eval|check|export|report)\b)|slurm\.sbatch "


def commands():
    files = [*PAGES, ROOT / "docker/rayjob.yaml", ROOT / "scripts/slurm.sbatch"]
    for text in (path.read_text().replace("\\\n", " ") for path in files):
        for found in re.finditer(rf"({LAUNCHERS})([^`\n]*)", text):
            words = shlex.split(found[2], comments=True)
            words = ["train", *words] if "slurm" in found[1] else words
            if words[1:] and "$@" not in words:  # Otherwise it is only the command's name.
                yield words


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_each_command_in_the_manual_composes(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for module in (train, evaluate, check):
        monkeypatch.setattr(module, "run", mock.Mock())
    status, said = command(*words), capsys.readouterr().err
    if words[0] in ("export", "report"):  # Their arguments are accepted, and the run is absent.
        assert status == 2 and re.search("neither a checkpoint|not a run's folder", said), said
    else:
        assert status == 0, said


def test_each_setting_and_link_in_the_manual_exists():
    groups = "|".join(vars(Settings()))
    for path in PAGES:
        text = path.read_text()
        for key in re.findall(rf"`((?:{groups})\.[\w.]+)", text):
            if not key.endswith((".py", ".safetensors")):
                known = (
                    f"{k}.".startswith(key.rstrip(".") + ".") or key.startswith(f"{k}.")
                    for k in KEYS
                )
                assert any(known), (path.name, key)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
            assert (path.parent / target).exists(), (path.name, target)


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == page()


def names_read(node):
    """Attributes that are read, other than to check the settings themselves."""
    checks = ("validate", "_refuse_contradictions")
    if (
        isinstance(node, ast.FunctionDef)
        and node.name in checks
        and ast.unparse(node.returns) == "None"
    ):
        return
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.attr
    for child in ast.iter_child_nodes(node):
        yield from names_read(child)


def test_every_setting_is_read():
    read = {name for tree in SOURCES.values() for name in names_read(tree)}
    assert [key for key in KEYS if key.rpartition(".")[2] not in read] == []


def test_imports_run_one_way_and_engines_import_no_ray():
    engines = (
        "workers/rollout/",
        "workers/training/",
        "workers/sync/",
        "workers/data",
        "workers/runtime/rendezvous",
    )
    drivers_side = ("/group.py", "/stream.py")
    for name, tree in SOURCES.items():
        banned = () if name.startswith("trainer/") else ("rlvlm.trainer.",)
        if name.startswith("rlvlm/"):
            banned += ("rlvlm.workers.",) + ("ray.",) * (name != "rlvlm/compat/ray.py")
        elif name.startswith(engines) and not name.endswith(drivers_side):
            banned += ("ray.", "rlvlm.workers.runtime.group.", "rlvlm.workers.runtime.placement.")
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                wrong = [a.name for a in node.names if f"{parent}{a.name}.".startswith(banned)]
                assert not wrong or name in ("rlvlm/__init__.py", "rlvlm/__main__.py"), name
