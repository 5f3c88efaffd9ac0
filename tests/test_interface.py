"""A program written for a released version keeps working: its names, arguments, defaults and flags remain.

``python tests/test_interface.py > tests/interface-VERSION.json``, run on a release, records its interface.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import typer

from driftbayes.cli import app

PACKAGES = ("", ".models", ".models.kernels", ".simulate", ".plots")
OTHER_PATHS = {
    "driftbayes.checkpoint": "load CheckpointError",
    "driftbayes.filtering": "ParticleFilter CollapseWarning ImpossibleObservationError "
    "UnfilterableModelError",
    "driftbayes.limits": "LimitError",
    "driftbayes.parallel": "classify_streams",
    "driftbayes.validation": "validate_filter calibrate_filter sample_reference ValidationReport "
    "CalibrationReport ReferenceWarning",
}
REQUIRED = "required"


def default_of(value):
    if value is inspect.Parameter.empty:
        return REQUIRED
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "an object"


def arguments(thing):
    """Map each argument to its default, and its position if it has one."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return {}
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {
        stars.get(one.kind, one.name): "any"
        if one.kind in stars
        else default_of(one.default) + ("" if one.kind == one.KEYWORD_ONLY else f" at {position}")
        for position, one in enumerate(parameters)
    }


def interface():
    modules = [importlib.import_module(f"driftbayes{package}") for package in PACKAGES]
    names = {module: module.__all__ for module in modules}
    names |= {importlib.import_module(path): listed.split() for path, listed in OTHER_PATHS.items()}
    found = {}
    for module, listed in names.items():
        for name in listed:
            thing = getattr(module, name)
            found[f"{module.__name__}.{name}"] = arguments(thing)
            ours = [
                base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("driftbayes")
            ]
            for member in {key for base in ours for key in vars(base) if not key.startswith(("_", "set_"))}:
                found[f"{module.__name__}.{name}.{member}"] = arguments(getattr(thing, member))
    for name, command in typer.main.get_command(app).commands.items():
        found[f"driftbayes {name}"] = {
            flag: REQUIRED if option.required else repr(getattr(option.default, "value", option.default))
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
            if flag.startswith("-")
        }
    return found


def breaks(before, now):
    for name, old in before.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        for argument, form in old.items():
            new = now[name].get(argument, "absent")
            relaxed = (
                form.startswith(REQUIRED) and new != "absent" and form.endswith(new.partition(" at ")[2])
            )
            if new != form and not (relaxed and (" at " in new) >= (" at " in form)):
                yield f"{name}: {argument} was {form}, and is {new}"
        for argument, form in now[name].items():
            if argument not in old and form.startswith(REQUIRED):
                yield f"{name}: {argument} is new and required"


@pytest.mark.parametrize(
    "record", sorted(Path(__file__).parent.glob("interface-*.json")), ids=lambda p: p.stem
)
def test_the_released_interface_remains(record):
    assert list(breaks(json.loads(record.read_text()), interface())) == []


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, *, c=2, added=3: None, False),
        (lambda a=0, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, added=0, b=1, *, c=2: None, True),
        (lambda *, a, b=1, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=2, added: None, True),
    ],
)
def test_each_kind_of_break_is_caught(new, broken):
    assert any(breaks({"f": arguments(lambda a, b=1, *, c=2: None)}, {"f": arguments(new)})) == broken


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(interface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
