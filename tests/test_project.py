"""The manual, the settings and the layout agree with the code."""

import ast
import copy
import os
import re
import shlex
import sys
import tomllib
from collections import defaultdict
from functools import reduce
from graphlib import TopologicalSorter
from unittest import mock

import pytest
from mypy import build
from mypy.nodes import MemberExpr
from mypy.options import Options
from packaging.specifiers import SpecifierSet

from rlvlm.settings import Settings
from rlvlm.trainer.commands import check, evaluate, plan, play, train
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.storage.folder import write_settings
from scripts.settings_page import entries, page
from tests.conftest import ROOT, cases
from tests.processes import shell
from tests.runs import command

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in ("rlvlm", "workers", "trainer")
    for path in (ROOT / folder).rglob("*.py")
    if path == path.resolve()
}
KEYS = [key for key, _, _ in entries(Settings(), "")]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{n}" for n in range(8, 30)))
# What each of these runs is an rlvlm command.
LAUNCHERS = (
    r"(?:\brlvlm|scripts/submit) (?=(?:train|eval|check|play|plan|export|report)\b)|slurm\.sbatch "
)


def commands():
    files = [*PAGES, ROOT / "docker/rayjob.yaml", ROOT / "scripts/slurm.sbatch"]
    for text in (path.read_text().replace("\\\n", " ") for path in files):
        for found in re.finditer(rf"({LAUNCHERS})([^`\n]*)", text):
            words = shlex.split(found[2], comments=True)
            words = ["train", *words] if "slurm" in found[1] else words
            # Without arguments it is only a name. test_guides.py runs those with a user's recipe.
            if words[1:] and not {"$@", "--config-dir"} & {*words}:
                yield words


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_each_command_in_the_manual_composes(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # `plan` hides the GPUs.
    for module in (train, evaluate, check, plan, play):
        monkeypatch.setattr(module, "run", mock.Mock())
    if "run=runs/mine" in words:
        (tmp_path / "runs/mine/model").mkdir(parents=True)
        write_settings(compose(["model.path=any"]), tmp_path / "runs/mine")
    status, said = command(*words), capsys.readouterr().err
    if words[0] in ("export", "report"):  # Their arguments are accepted, and the run is absent.
        assert status == 2 and re.search("neither a checkpoint|not a run's folder", said), said
    else:
        assert status == 0, said


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_each_setting_and_link_in_the_manual_exists():
    groups = "|".join(vars(Settings()))
    for path in PAGES:
        text = path.read_text()
        for key in re.findall(rf"`((?:{groups})\.[\w.]+)", text):
            if not key.endswith((".py", ".safetensors", ".json")):
                known = (
                    f"{k}.".startswith(key.rstrip(".") + ".") or key.startswith(f"{k}.")
                    for k in KEYS
                )
                assert any(known), (path.name, key)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            linked = path.parent / target if target else path
            assert linked.exists(), (path.name, target)
            assert not anchor or anchor in anchors(linked), (path.name, target, anchor)


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == page()


class OnlyUses(ast.NodeTransformer):
    """Drops the code that only checks the settings, and assignments to attributes."""

    def visit_FunctionDef(self, node):
        if node.name in ("validate", "_refuse_contradictions") and node.args.args[0].arg == "self":
            node.body = [ast.Pass()]
        return self.generic_visit(node)

    def visit_Attribute(self, node):
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self":
            node.attr = "assigned"
        return self.generic_visit(node)


def attributes_read():
    """(class, attribute) pairs, with the class as mypy infers it."""
    options, sources = Options(), []
    options.export_types = options.preserve_asts = options.ignore_missing_imports = True
    options.incremental, options.cache_dir = False, os.devnull
    options.python_executable, options.follow_imports = None, "skip"
    for name, tree in SOURCES.items():
        module = f"rlvlm/{name.removeprefix('rlvlm/')}"[:-3].removesuffix("/__init__")
        text = ast.unparse(OnlyUses().visit(copy.deepcopy(tree)))
        sources.append(build.BuildSource(name, module.replace("/", "."), text))
    types = build.build(sources, options).types
    members = [node for node in types if isinstance(node, MemberExpr)]
    return {(str(types.get(node.expr)), node.name) for node in members}


@pytest.mark.slow
def test_every_setting_is_read():
    """By its owner's type, so that `trainer.epochs` can't pass because `algorithm.epochs` is."""
    read, unread = attributes_read(), []
    for key in (key for key in KEYS if not key.startswith("data.columns.")):  # Read by role.
        *path, name = key.split(".")
        owners = type(reduce(getattr, path, Settings())).__mro__
        if not read & {(f"{owner.__module__}.{owner.__name__}", name) for owner in owners}:
            unread.append(key)
    assert unread == []


@pytest.mark.slow
@pytest.mark.parametrize("python", cases(PYTHONS, PYTHONS[0]))
def test_the_tested_versions_resolve_on_each_python_that_is_claimed(python):
    compile_ = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras"]
    target = ["--python-version", python, "--python-platform", "x86_64-manylinux_2_39"]
    found = shell(*compile_, "--group", "dev", "-c", "scripts/constraints.txt", *target, cwd=ROOT)
    assert "\nvllm==" in found.stdout and "\nav==" in found.stdout
    assert f"Python {PYTHONS[0]} to {PYTHONS[-1]}" in (ROOT / "README.md").read_text()


def test_only_compat_patches_a_library():
    patch = re.compile(r"\bray\._private|\bsetattr\(|mock\.patch\.(object|multiple)\((?!sys, )")
    outside = [name for name in SOURCES if not name.startswith("rlvlm/compat/")]
    assert [name for name in outside if patch.search(ast.unparse(SOURCES[name]))] == []


def test_imports_run_one_way_and_engines_import_no_ray():
    engines = (
        "workers/rollout/",
        "workers/training/",
        "workers/sync/",
        "workers/data",
        "workers/runtime/rendezvous",
    )
    drivers_side = ("/client.py", "/replica.py", "/weight_sync.py", "/media.py", "/teacher.py")
    for name, tree in SOURCES.items():
        banned = () if name.startswith("trainer/") else ("rlvlm.trainer.",)
        if name.startswith("rlvlm/"):
            banned += ("rlvlm.workers.",) + ("ray.",) * (name != "rlvlm/compat/ray.py")
        elif name.startswith(engines) and not name.endswith(drivers_side):
            banned += ("ray.", "rlvlm.workers.runtime.client.", "rlvlm.workers.runtime.placement.")
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                wrong = [a.name for a in node.names if f"{parent}{a.name}.".startswith(banned)]
                assert not wrong or name in ("rlvlm/__init__.py", "rlvlm/__main__.py"), name


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (parent + alias.name for alias in node.names)


def test_no_two_folders_import_each_other_even_through_others():
    imported = defaultdict(set)
    for name, tree in SOURCES.items():
        if name in ("rlvlm/__init__.py", "rlvlm/__main__.py"):  # The entry points, above all.
            continue
        for module in imports_of(tree):
            if module.startswith("rlvlm."):
                path = ROOT / module.replace(".", "/")
                folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
                imported[(ROOT / name).parent].add(folder.resolve())
    others = {folder: its_imports - {folder} for folder, its_imports in imported.items()}
    assert len([*TopologicalSorter(others).static_order()]) > 30  # It raises for a cycle.
