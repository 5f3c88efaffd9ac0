"""The functions of one time step.

A model has a few stages: the first step, perhaps some more while its lags fill, and then one that repeats.
A *state* is an array of shape (width, particles). Static parameters come first in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
from numpy.typing import NDArray
from pytensor.gradient import NullTypeGradError
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph

from ..graph.fused import FusedStep, fuse
from ..graph.interpreter import BatchedFunction
from ..numerics.arrays import Array
from .feeds import StepData

_CACHE_SIZED = 2**16
"""Data values times particles in one pass over the likelihood, so that its temporaries stay in the cache."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a state-space model. Every function takes :meth:`arguments` after the arguments listed."""

    width: int
    noise_size: int
    reads: tuple[tuple[str, int], ...]  # the data that the functions take, by name and lag
    advance: BatchedFunction  # (last state, noise) -> state
    raw_likelihood: BatchedFunction  # (state) -> log likelihood
    reports: dict[str, BatchedFunction]  # (state) -> a named variable
    predictions: dict[str, BatchedFunction]  # (state) -> a draw of an observed variable
    transition_density: BatchedFunction | None  # (last state, state) -> log density of the core rows
    static_size: int  # how many leading rows are continuous static parameters
    core_rows: NDArray[np.int64]  # random rows that this step's likelihood or a later step depends on
    signal_rows: NDArray[np.int64]  # continuous rows that this step's likelihood reads
    guided_noise: NDArray[np.int64]
    paths: BatchedFunction  # (state) -> the free variables' new entries
    path_keys: tuple[tuple[str, int, int], ...]  # for each, its name, time axis and position less the step's

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def arguments(self, recent: Sequence[StepData]) -> list[Any]:
        """Pick this stage's data from that of the latest steps, the present one last."""
        return [recent[-1 - lag][name] for name, lag in self.reads]

    @cached_property
    def _likelihood(self) -> BatchedFunction:
        """With the rewrites that PyMC relies on for accuracy, such as log(sigmoid(x)) -> -softplus(-x)."""
        raw = self.raw_likelihood
        stable = rewrite_graph(clone_replace(raw.outputs), include=("canonicalize", "stabilize"))
        return BatchedFunction(raw.particle_inputs, raw.data_inputs, stable)

    def log_likelihood(self, state: Array, arguments: Sequence[Any]) -> Array:
        """Return each particle's log likelihood, of shape (particles,)."""
        chunk = max(_CACHE_SIZED // max(sum(map(np.size, arguments)), 4), 128)
        parts = range(0, state.shape[1], chunk)
        return np.concatenate([self._likelihood(state[:, i : i + chunk], *arguments)[0] for i in parts])

    @cached_property
    def gradient(self) -> BatchedFunction | None:
        """(state) -> the gradient of the log likelihood; None if there is none, or no noise to guide."""
        if not (len(self.signal_rows) and len(self.guided_noise)):
            return None
        function = self._likelihood
        try:
            slope = pytensor.grad(function.outputs[0], function.particle_inputs, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError):
            return None
        return BatchedFunction(function.particle_inputs, function.data_inputs, slope)

    @cached_property
    def fused(self) -> FusedStep | None:
        """The bootstrap step as one compiled loop, if the stage is small enough to write out."""
        return fuse(self.advance, self._likelihood, self.noise_size)
