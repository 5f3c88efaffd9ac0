"""Where a pickle of version 0.1.0 finds the classes that it names.

``pickle`` imports a class's module and asks it for the name. A module that is gone is stood in for, and one
that has lost the name is given it, as a :class:`Record`. A name that lives on must still accept what was
pickled: a dataclass does, whatever its fields are now, but a named tuple whose fields change must be renamed.

This runs on every ``import driftbayes``, so it imports nothing slow.
"""

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Self

_INFERENCE = "driftbayes.inference"
_GONE = (
    f"{_INFERENCE}.tracking",
    f"{_INFERENCE}.online_gp",
    *(
        f"{_INFERENCE}.smc.{name}"
        for name in ("stepper", "state_space", "stage", "batched", "feeds", "fused")
    ),
    f"{_INFERENCE}.smc.derive",
)
"""Modules and packages whose names are never used again. Anything in them is a record."""

_LIVING = {
    "driftbayes.estimators.drift": ("DriftState",),
    "driftbayes.estimators.gp": ("_Fit",),
    "driftbayes.estimators.inputs": ("Scaling",),
    "driftbayes.estimators.stream": ("Step",),
    f"{_INFERENCE}.gp.covariance": ("Hyperparameters",),
    f"{_INFERENCE}.gp.evidence": ("Labels",),
    f"{_INFERENCE}.gp.posterior": ("Posterior",),
    f"{_INFERENCE}.kalman_particle": ("Settings", "State"),
    "driftbayes.models.kernels.form": ("KernelForm",),
}
"""The pickled classes of the other modules. Each is a record if it, or its module, no longer exists."""

_MOVED = {f"{_INFERENCE}.smc.errors": "driftbayes"}
"""Modules of public classes, and where those are now."""


class _RecordType(type):
    def __getattr__(cls, name: str) -> Any:
        """Stand in for a class method, or a nested class, by which an object was to be rebuilt."""
        if name.startswith("__"):
            raise AttributeError(name)
        return record_type(cls.__module__, f"{cls.__name__}.{name}")


class Record(metaclass=_RecordType):
    """An object of a class that no longer exists, or the result of calling a function that does not.

    Attributes
    ----------
    name : str
        The class's name, without its module.
    args : tuple
        What it was constructed with. For a named tuple, its fields in order.
    state : object
        What was pickled beside those. For most classes, a dictionary of attributes; otherwise None.
    """

    name: str
    args: tuple[Any, ...]
    state: Any

    def __new__(cls, *args: Any) -> Self:
        self = super().__new__(cls)
        self.name, self.args, self.state = cls.__name__, args, None
        return self

    def __setstate__(self, state: Any) -> None:
        # Protocols 0 and 1 go round __new__.
        self.name, self.args, self.state = type(self).__name__, vars(self).get("args", ()), state

    def __repr__(self) -> str:
        return f"<record of {type(self).__module__}.{self.name}>"


class _TupleRecord(tuple[Any, ...]):
    """The record of a named tuple: protocols 0 and 1 can rebuild one only as a subclass of ``tuple``."""

    state = None

    def __new__(cls, *args: Any) -> Self:
        return super().__new__(cls, args)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self)


NAMED_TUPLES = {
    "DriftState": "tracker watch",
    "Tracker": "seed step pins view shapes hypotheses rigid holding calm",
    "Pins": "covariance components tail_df mean_drift velocity_drift variance_drift share_drift common_drift "
    "cautious",
    "View": "columns centre scale grain",
    "Hypothesis": "shape dynamics moments log_weight",
    "Shape": "covariance tail_df ridge",
    "Dynamics": "mean_drift velocity_drift variance_drift share_drift common_drift",
    "Moments": "owner weight weight_rows motion spread unit covariance covariance_rows",
    "Watch": "most score freedom X labels patience waited",
    "FilterState": "steps particles log_weights log_total ess log_evidence ancestors recent needs_guide",
}
"""The fields of the named tuples in an object's own state, which a pickle holds by position alone."""


@cache
def record_type(module: str, name: str) -> type:
    """Return the stand-in for ``module.name``."""
    return type(name, (_TupleRecord if name in NAMED_TUPLES else Record,), {"__module__": module})


def loads(pickled: bytes) -> Any:
    """Open a pickle within a pickle, with everything from ``driftbayes.inference`` as a record."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith(_INFERENCE):
                return record_type(module, name)
            if (module, name) == ("cloudpickle.cloudpickle", "subimport"):  # a module that a closure uses
                return _module_or_record
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickled)).load()


def _module_or_record(name: str) -> Any:
    return record_type(name, "module") if name.startswith(_INFERENCE) else importlib.import_module(name)


def _is_gone(module: str) -> bool:
    return any(f"{module}.".startswith(f"{gone}.") for gone in _GONE)


def _missing_name(module: str, name: str) -> Any:
    if module in _MOVED and not name.startswith("__"):
        return getattr(importlib.import_module(_MOVED[module]), name)
    if name in _LIVING.get(module, ()) or (_is_gone(module) and not name.startswith("__")):
        return record_type(module, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder:
    """Finds the modules above, and loads those that are gone as empty packages."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not (name in _LIVING or name in _MOVED or _is_gone(name)):
            return None
        found: Any = PathFinder.find_spec(name, path) if name in _LIVING else None
        if found is None or found.loader is None:
            loader: Any = self
            return ModuleSpec(name, loader, is_package=True)
        found.loader.exec_module = partial(self.exec_module, run=found.loader.exec_module)
        return found

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType, run: Callable[[ModuleType], None] | None = None) -> None:
        if run is not None:
            run(module)
        vars(module).setdefault("__getattr__", partial(_missing_name, module.__name__))


def install() -> None:
    """Make the old names importable."""
    sys.meta_path.insert(0, _Finder())
