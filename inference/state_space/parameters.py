"""A model's static parameters, and their prior.

They lie end to end in a vector, on the scale that NUTS uses, where any small move is valid. That vector is
also the first rows of every state.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import UnfilterableModelError
from ..graph.interpreter import BatchedFunction
from ..numerics.arrays import Array, Indices

_MOST_DRAWN = 10**8  # numbers


@dataclass(frozen=True, eq=False)
class Parameter:
    """One free variable that does not vary in time. ``statics`` is the vector of them all."""

    name: str
    rows: range
    shape: tuple[int, ...]  # as declared
    discrete: bool
    transformed: bool
    parents: frozenset[str]  # the parameters on which its prior depends
    noise_size: int
    draw: BatchedFunction  # (statics, noise) -> its rows
    log_prior: BatchedFunction | None  # (statics) -> log density of its rows, if PyMC finds one
    unconstrain: BatchedFunction  # (statics, its value as declared) -> its rows


@dataclass(frozen=True, eq=False)
class Prior:
    """The prior of some of a model's parameters, among them all their parents. ``theta`` has their rows."""

    parameters: tuple[Parameter, ...]  # parents first
    width: int  # of the vector of all the model's parameters

    def of(self, names: Collection[str]) -> "Prior":
        return Prior(tuple(parameter for parameter in self.parameters if parameter.name in names), self.width)

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @property
    def rows(self) -> Indices:
        return np.array([row for parameter in self.parameters for row in parameter.rows], dtype=np.int64)

    @property
    def discrete(self) -> Array:
        """Whether each row of ``theta`` holds whole numbers."""
        return np.array([p.discrete for p in self.parameters for _ in p.rows], dtype=bool)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return ``theta`` of shape (rows, count). A draw that its transform rules out is not finite."""
        statics = np.zeros((self.width, count))
        for parameter in self.parameters:
            noise, seed = rng.standard_normal((parameter.noise_size, count)), int(rng.integers(2**63))
            statics[parameter.rows] = parameter.draw(statics, noise, seed=seed)[0]
        return statics[self.rows]

    def draw_valid(self, count: int, rng: np.random.Generator) -> tuple[Array, float]:
        """Return draws that no transform rules out, and the share of the prior that is such."""
        found, tried, size = list[Array](), 0, count
        while sum(part.shape[1] for part in found) < count:
            if tried * len(self.rows) > _MOST_DRAWN:
                raise UnfilterableModelError(
                    "Cannot filter "
                    f"{[p.name for p in self.parameters if p.transformed] or self.names}: almost no "
                    "draw of their prior is finite and allowed by their transforms. Declare a "
                    "distribution with "
                    "that support, such as a cumulative sum of positive gaps for ordered values."
                )
            theta, tried, size = (
                self.draw(size, rng),
                tried + size,
                min(4 * size, max(2**20 // max(len(self.rows), 1), count)),
            )
            found.append(theta[:, np.isfinite(theta).all(axis=0)])
        theta = np.hstack(found)
        return theta[:, :count], theta.shape[1] / tried

    def log_density(self, theta: Array) -> Array:
        """Return the log prior of each column, with ``-inf`` where it is not valid."""
        statics, total = np.zeros((self.width, theta.shape[1])), np.zeros(theta.shape[1])
        statics[self.rows] = theta
        with np.errstate(invalid="ignore"):
            for parameter in self.parameters:
                assert parameter.log_prior is not None
                total += parameter.log_prior(statics)[0]
        return np.where(np.isfinite(total) & np.isfinite(theta).all(axis=0), total, -np.inf)

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        """Return ``theta`` from the parameters' values as declared, each with draws on a last axis."""
        statics = np.zeros((self.width, next(iter(values.values()), np.zeros(1)).shape[-1]))
        for parameter in self.parameters:
            statics[parameter.rows] = parameter.unconstrain(statics, values[parameter.name])[0]
        return statics[self.rows]
