"""What is imported is declared, an upgrade runs no stale code, and nothing needs a writable home."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
FOLDERS = ("driftbayes", "inference", "models")


def outside_imports():
    """Return the dotted path of everything that is imported from another library."""
    found = set()
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in found if name.partition(".")[0] not in {"driftbayes", *sys.stdlib_module_names}}


def test_imports_are_declared_and_private_ones_are_bounded():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["dask"])
    bounds = {canonicalize_name(one.name): {bound.operator for bound in one.specifier} for one in listed}
    providers = packages_distributions()
    for name in outside_imports():
        declared = bounds.keys() & map(canonicalize_name, providers[name.partition(".")[0]])
        assert declared, f"{name} is not declared"
        needed = {">=", "<"} if "._" in name else {">="}
        assert needed <= bounds[declared.pop()], f"{name} needs the bounds {needed}"


@pytest.fixture
def install(tmp_path):
    """A copy of the library, with three more modules: compiled code, what it calls, and a constant."""
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    compiled = "from numba import njit\n{}\n@njit(cache=True)\ndef {}():\n    return {}\n"
    (tmp_path / "inference/table.py").write_text("OFFSET = 10\n")
    (tmp_path / "inference/callee.py").write_text(compiled.format("", "inner", 1))
    imports = "from .callee import inner\nfrom .table import OFFSET"
    (tmp_path / "inference/caller.py").write_text(compiled.format(imports, "outer", "inner() + OFFSET"))
    return tmp_path


def run(folder, code="", environment=None):
    """Return the compiled function's result, and how often it came from the cache."""
    code += "\nfrom driftbayes.inference.caller import outer; print(outer(), outer.stats.cache_hits.total())"
    done = subprocess.run(
        [sys.executable, "-B", "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.slow
def test_compiled_code_follows_changes_in_other_files(install):
    assert [run(install), run(install)] == ["11 0", "11 1"]
    callee = install / "inference/callee.py"
    callee.write_text(callee.read_text().replace("return 1", "return 2"))
    assert run(install) == "12 0"
    (install / "inference/table.py").write_text("OFFSET = 20\n")
    assert run(install) == "22 0"


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="other systems keep caches elsewhere")
def test_caches_move_to_a_temporary_folder_if_nothing_else_can_be_written(install):
    # A file in a folder's place stops even root, whom permissions do not.
    for blocked in ("home", "driftbayes/__pycache__", "inference/__pycache__"):
        (install / blocked).touch()
    (install / "tmp").mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(install / "home"), "TMPDIR": str(install / "tmp")}
    code = "import driftbayes, matplotlib.pyplot, pytensor; pytensor.tensor.ones(2).sum().eval()"
    assert [run(install, code, environment), run(install, "", environment)] == ["11 0", "11 1"]
    (cache,) = (install / "tmp").glob("driftbayes-cache-*")
    assert {path.name for path in cache.iterdir()} == {"matplotlib", "numba", "pytensor"}
