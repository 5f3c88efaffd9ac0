"""The notebooks and the examples in the manual run.

A page's ``python`` and ``sh`` blocks run in order, in one empty folder, and its Python shares one namespace.
A shell block runs if one of its lines calls ``driftbayes`` directly. A block that cannot run here, such as
one that needs a cluster, follows the comment ``<!-- not run -->``.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COSTLY = ("01_", "02_", "05_", "06_", "08_")  # these run NUTS, many fits, or a paper's experiments in full
NOTEBOOKS = [
    pytest.param(path, marks=pytest.mark.exhaustive if path.name.startswith(COSTLY) else ())
    for path in sorted((ROOT / "notebooks").glob("*.ipynb"))
]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def name(path):
    return path.relative_to(ROOT).as_posix()


def examples(text):
    """Yield the language, first line and code of each block that is meant to run."""
    previous = ""
    for token in MarkdownIt().parse(text):
        if token.type == "fence" and "<!-- not run -->" not in previous:
            if token.info == "python":
                yield "python", token.map[0] + 1, token.content
            elif token.info in ("sh", "bash") and re.search(
                r"(^|\| *)driftbayes ", token.content, re.MULTILINE
            ):
                yield "sh", token.map[0] + 1, token.content
        previous = token.content


def test_the_right_blocks_are_chosen():
    blocks = ["python\na", "sh\npip install .", "sh\ncat a | driftbayes classify -", "text\ndriftbayes demo"]
    page = "".join(f"```{block}\n```\n\n" for block in blocks) + "<!-- not run -->\n```python\nb\n```\n"
    assert list(examples(page)) == [("python", 1, "a\n"), ("sh", 9, "cat a | driftbayes classify -\n")]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    inline = [
        child for token in MarkdownIt().parse(page.read_text("utf-8")) for child in token.children or ()
    ]
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
    local = [target.partition("#")[0] for target in targets if target and ":" not in target]
    assert [target for target in local if not (page.parent / target).exists()] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("default")  # an example may show a warning on purpose
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page.read_text("utf-8")))], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", PATH)
    namespace = {"__name__": "__main__"}
    for language, line, code in examples(page.read_text("utf-8")):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), namespace)
        else:
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", code], capture_output=True, text=True)
            assert done.returncode == 0, f"{name(page)}, line {line}:\n{done.stderr}"
    plt.close("all")


@pytest.mark.notebook
@pytest.mark.filterwarnings("default")  # Jupyter's own; the notebook runs in another process
@pytest.mark.parametrize("path", NOTEBOOKS, ids=name)
def test_notebook_runs_and_was_committed_with_its_figures(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    def figures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum(any(kind.startswith("image/") for kind in output.get("data", ())) for output in outputs)

    monkeypatch.setenv("PATH", PATH)
    monkeypatch.delenv("MPLBACKEND")  # Jupyter's own back end is the one that captures figures
    notebook = nbformat.read(path, as_version=4)
    committed = figures(notebook)
    nbclient.NotebookClient(notebook, timeout=900, kernel_name="python3").execute(cwd=tmp_path)
    assert figures(notebook) == committed > 0
