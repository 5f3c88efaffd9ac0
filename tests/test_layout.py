"""Imports run one way, driftbayes -> inference -> models, and always under the installed names."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"models": set(), "inference": {"models"}, "driftbayes": {"models", "inference"}}


def exported(folder):
    stub = ast.parse((ROOT / folder / "__init__.pyi").read_text(encoding="utf-8"))
    return {alias.name for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names}


def imported_names(source, package):
    """Yield the parts of each name that a module of ``package`` imports, and if it does so relatively."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from (([*base, *module, alias.name], node.level > 0) for alias in node.names)


def faults(source, path):
    folder = path.parts[0]
    package = list(path.parts[:-1]) if folder == "driftbayes" else ["driftbayes", *path.parts[:-1]]
    for name, relative in imported_names(source, package):
        if name[0] in ("models", "inference"):
            yield f"{path}: a bare import of {name[0]} makes a second copy of its classes"
        if name[0] != "driftbayes" or folder not in MAY_IMPORT:
            continue
        target = name[1] if name[1:2] in (["models"], ["inference"]) else "driftbayes"
        if target == folder:
            if folder != "driftbayes" and not relative:
                yield f"{path}: import {'.'.join(name)} relatively"
        elif target not in MAY_IMPORT[folder]:
            yield f"{path}: {folder} may not import {'.'.join(name)}"
        elif len(name) > 2 and name[2] not in exported(target):
            yield f"{path}: {target} does not export {name[2]}"


@pytest.mark.parametrize("folder", [*MAY_IMPORT, "tests", "benchmarks"])
def test_imports_follow_the_layout(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    found = [fault for path in paths for fault in faults(path.read_text("utf-8"), path.relative_to(ROOT))]
    assert found == []


@pytest.mark.parametrize(
    ("source", "path", "fault"),
    [
        ("import models", "tests/a.py", "bare import"),
        ("from inference.smc import x", "driftbayes/a.py", "bare import"),
        ("from driftbayes.inference import smc", "models/a.py", "may not import"),
        ("from ..limits import check_limit", "inference/a.py", "may not import"),
        ("from driftbayes.models.labels import encode_labels", "driftbayes/a.py", "does not export"),
        ("from driftbayes.models import Batch", "models/a.py", "relatively"),
    ],
)
def test_each_kind_of_fault_is_caught(source, path, fault):
    (found,) = faults(source, Path(path))
    assert fault in found


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import driftbayes.cli", {"numpy", "pandas", "numba", "matplotlib"}),
        (
            "from driftbayes import DriftClassifier, KalmanParticleClassifier",
            {"pymc", "pytensor", "matplotlib"},
        ),
    ],
)
def test_slow_imports_wait_until_they_are_needed(code, absent):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not absent & set(loaded.split())


LAYERS = [
    "errors",
    "compile_cache",
    "numerics",
    "graph",
    "hmc",
    "state_space",
    "joint",
    "filters",
    "smc",
    "reference",
    "mixture",
    "gp",
    "kalman_particle",
    "accounts",
]


def import_graph():
    """Map each module of the library to those that it imports when it is loaded."""
    files = {
        ("driftbayes", *path.relative_to(ROOT).with_suffix("").parts[folder == "driftbayes" :]): path
        for folder in MAY_IMPORT
        for path in (ROOT / folder).rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        tree = ast.parse(path.read_text("utf-8"))
        top = ast.unparse([node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)])
        names = [tuple(name) for name, _ in imported_names(top, list(module[:-1]))]
        graph[module] = {found for name in names for found in (name, name[:-1]) if found in files}
    return graph


def test_no_files_import_each_other():
    TopologicalSorter(import_graph()).prepare()
    with pytest.raises(CycleError):
        TopologicalSorter(
            import_graph()
            | {("driftbayes", "inference", "errors"): {("driftbayes", "inference", "smc", "cloud")}}
        ).prepare()


@pytest.mark.parametrize(
    "path", sorted((ROOT / "inference").rglob("*.py")), ids=lambda path: path.relative_to(ROOT).as_posix()
)
def test_each_layer_of_inference_imports_only_from_those_above_it(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    names = [name for name, _ in imported_names(path.read_text("utf-8"), ["driftbayes", *parts[:-1]])]
    if parts[1] != "__init__":
        layers = {name[2] for name in names if name[:2] == ["driftbayes", "inference"]}
        assert layers <= set(LAYERS[: LAYERS.index(parts[1]) + 1])
    if parts[1] in ("numerics", "filters", "smc"):
        assert not {"pymc", "pytensor"} & {name[0] for name in names}
