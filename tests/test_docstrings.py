"""Every public name has a full docstring, whose example runs, and the API reference is made from them."""

import doctest
import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from sklearn.base import BaseEstimator

import driftbayes as db

FOLDER = Path(__file__).parents[1] / "docs" / "api"
api = SimpleNamespace(**runpy.run_path(str(FOLDER / "generate.py")))


def public():
    """Return each documented thing once, though several classes may inherit it."""
    found = {}
    for package in api.PACKAGES:
        for entry in api.entries(package):
            for one in (entry, *entry.members):
                if not (one.is_constant or one.is_borrowed):
                    found.setdefault(id(definition(one)), one)
    return list(found.values())


def definition(entry):
    for holder in ("fget", "func", "__func__"):
        if not inspect.isclass(entry.thing) and hasattr(entry.thing, holder):
            return getattr(entry.thing, holder)
    return entry.thing


def cases(entries):
    return [pytest.param(entry, id=entry.name) for entry in entries]


def documented(doc, *titles):
    """Map each name that is listed under ``titles`` to its type and its description."""
    listed = [item for title in titles for item in api.items(api.sections(doc).get(title, ""))]
    return {
        name.strip(" *"): (heading.partition(" : ")[2], description)
        for heading, description in listed
        for name in heading.partition(" : ")[0].split(",")
    }


def gaps(entry):
    """Yield what the docstring lacks. A property or an exception needs only a summary."""
    sections, is_class = api.sections(entry.doc), inspect.isclass(entry.thing)
    if not sections[""]:
        yield "a summary"
    if entry.is_property or (is_class and issubclass(entry.thing, BaseException)):
        return
    described = documented(entry.doc, "Parameters", *["Attributes"] * is_class)
    for parameter in entry.parameters:
        kind, description = described.get(parameter.name, ("", ""))
        if not description:
            yield f"a description of {parameter.name}"
        elif parameter.default is not parameter.empty and not ("default" in kind or "optional" in kind):
            yield f"'default' or 'optional' in the type of {parameter.name}"
    names = {parameter.name for parameter in entry.parameters}
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in entry.parameters):
        yield from (f"the parameter {name}" for name in documented(entry.doc, "Parameters").keys() - names)
    returns = None if is_class else inspect.signature(entry.thing).return_annotation
    if returns not in (None, "None") and not {"Returns", "Yields"} & sections.keys():
        yield "Returns"
    if ">>>" not in sections.get("Examples", ""):
        yield "Examples"


@pytest.mark.parametrize("entry", cases(public()))
def test_the_docstring_is_complete(entry):
    assert list(gaps(entry)) == []


def test_each_kind_of_gap_is_found():
    def function(a, b=1) -> int:
        """Do it.

        Parameters
        ----------
        b : int
            Described.
        c : int
        """

    assert len(list(gaps(api.Entry("function", function)))) == 5


ESTIMATORS = [one for one in public() if inspect.isclass(one.thing) and issubclass(one.thing, BaseEstimator)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")
@pytest.mark.parametrize("entry", cases(ESTIMATORS))
def test_fitted_attributes_are_listed(entry):
    stream = db.simulate.rotating(steps=1, rows_per_class=15, random_seed=0)
    fitted = entry.thing(random_state=0).fit(pd.DataFrame(stream.X[0], columns=["a", "b"]), stream.y[0])
    attributes = {name for name in dir(fitted) if name.endswith("_") and not name.startswith("_")}
    assert attributes - documented(entry.doc, "Attributes").keys() == set()


@pytest.mark.slow
@pytest.mark.filterwarnings("default")  # an example may show a warning on purpose
@pytest.mark.parametrize("entry", cases(entry for entry in public() if ">>>" in entry.doc))
def test_the_example_runs(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", "np": np, "pd": pd, "pm": pm, "az": az, "db": db}
    example = doctest.DocTestParser().get_doctest(entry.doc, names, entry.name, None, None)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, verbose=False)
    failed = runner.run(example, out=report.append).failed
    plt.close("all")
    assert not failed, "".join(report)


def test_the_reference_is_current():
    written = {path.name: path.read_text("utf-8") for path in FOLDER.glob("*.md")}
    stale = {name for name, _ in written.items() ^ api.pages().items()}
    assert not stale, "Run: python docs/api/generate.py"
