"""A ``pm.gp.cov`` kernel and its PyMC hyperprior, as NumPy functions with gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from scipy.linalg import LinAlgError, cholesky, eigvalsh

from driftbayes.models import kernels

from ..graph.functions import interpret
from ..numerics.arrays import Array


class IndefiniteKernelError(ValueError):
    """The kernel matrix is not positive semi-definite, so no Gaussian process has it as its covariance."""


@dataclass(frozen=True)
class Hyperparameters:
    """One value of each of the softmax GP's hyperparameters.

    Attributes
    ----------
    columns : ndarray of shape (n_kept,)
        The features in use. The others have a relevance of zero.
    relevance : ndarray of shape (n_kept,)
    typical_relevance, amplitude : float
    parameters : ndarray of shape (n_parameters,)
    """

    columns: NDArray[np.int64]
    relevance: NDArray[np.float64]
    typical_relevance: float
    amplitude: float
    parameters: NDArray[np.float64]

    @classmethod
    def as_given(cls, form: kernels.KernelForm) -> Self:
        """Return the values that leave the kernel as it is."""
        width = form.n_features
        return cls(np.arange(width), np.ones(width), 1.0, 1.0, np.array([*form.parameters.values()]))

    def sharing(self, columns: NDArray[np.int64]) -> Self:
        """Return these values for other ``columns``, each with the typical relevance."""
        return replace(self, columns=columns, relevance=np.full(len(columns), self.typical_relevance))


class Covariance:
    """Evaluates a kernel at given hyperparameters. Rows hold only the hyperparameters' ``columns``."""

    def __init__(self, form: kernels.KernelForm) -> None:
        self._unknowns = [pt.dscalar("amplitude"), pt.dvector("relevance"), pt.dvector("parameters")]
        self._columns, self._left, self._right = pt.lvector("columns"), pt.dmatrix("X"), pt.dmatrix("Xs")
        amplitude, relevance, parameters = self._unknowns
        self._kernel = form.covariance(amplitude, relevance, parameters, self._columns)
        self._functions: dict[tuple[str, bool], Callable[..., Any]] = {}

    @classmethod
    def of(cls, form: kernels.KernelForm) -> "Covariance":
        """Return an evaluator, shared with recent fits of the same kernel."""
        return cls(form) if form.key is None else _shared(_ByKey(form.key, form))

    def __call__(self, at: Hyperparameters, X: Array, Xs: Array | None = None) -> Array:
        """Return the kernel matrix. White noise appears only when ``Xs`` is absent."""
        return self._run("square" if Xs is None else "cross", at, X, Xs)[0]

    def diagonal(self, at: Hyperparameters, X: Array) -> Array:
        """Return each row's prior variance."""
        return self._run("diagonal", at, X)[0]

    def pull_back(self, slope: Array, at: Hyperparameters, X: Array, Xs: Array | None = None) -> Array:
        """Turn a derivative in the kernel matrix into one in amplitude, relevance and parameters."""
        return np.hstack(self._run("square" if Xs is None else "cross", at, X, Xs, slope))

    def slopes(self, coefficients: Array, at: Hyperparameters, X: Array, Xs: Array) -> Array:
        """Return the gradient of ``sum_i coefficients[i] k(X[i], x)`` at each row x of ``Xs``."""
        return self._run("rows", at, X, Xs, np.outer(coefficients, np.ones(len(Xs))))[0]

    def _run(
        self, kind: str, at: Hyperparameters, X: Array, Xs: Array | None = None, slope: Array | None = None
    ) -> list[Array]:
        key = kind, slope is not None
        if key not in self._functions:
            self._functions[key] = self._prepare(*key)
        values = np.asarray(at.amplitude), at.relevance, at.parameters, at.columns, X, Xs, slope
        return self._functions[key](*(value for value in values if value is not None))

    def _prepare(self, kind: str, backward: bool) -> Callable[..., Any]:
        rows = [self._left, self._right] if kind in ("cross", "rows") else [self._left]
        inputs = [*self._unknowns, self._columns, *rows]
        matrix = pt.cast(self._kernel(*rows, diag=kind == "diagonal"), "float64")
        if not backward:
            return interpret(inputs, [matrix], simplify=kind == "square")
        slope = pt.dmatrix("slope")
        unknowns = [self._right] if kind == "rows" else self._unknowns
        gradients = pytensor.grad(None, unknowns, known_grads={matrix: slope}, disconnected_inputs="ignore")
        return interpret([*inputs, slope], gradients, simplify=kind != "rows")


@dataclass(frozen=True)
class _ByKey:
    key: str
    form: kernels.KernelForm = field(compare=False)


@lru_cache(maxsize=32)
def _shared(entry: _ByKey) -> Covariance:
    return Covariance(entry.form)


@cache
def hyperprior_density(ard: bool) -> Callable[..., Any]:
    """Return the log density of :class:`Hyperprior` on the log scale, with its gradient.

    The function takes the prior's three medians, the number of features, and then the logarithms of
    amplitude, typical relevance, relevance (with ``ard``) and parameters.
    """
    medians, n_features = [pt.dscalar(), pt.dscalar(), pt.dvector()], pt.lscalar()
    with pm.Model(model=None, check_bounds=False) as model:
        kernels.Hyperprior(*medians).declare(n_features, ard)
    density = pm.pytensorf.rewrite_pregrad(model.logp())
    return interpret(
        [*medians, n_features, *model.value_vars], [density, *pt.grad(density, model.value_vars)]
    )


def check_semidefinite(matrix: Array) -> None:
    """Raise :class:`IndefiniteKernelError` unless ``matrix`` is a covariance, up to rounding error."""
    if not np.isfinite(matrix).all():
        raise IndefiniteKernelError(
            "The kernel matrix has values that are not finite. Standardise the features, and check the "
            "kernel's parameters."
        )
    slack = kernels.JITTER * np.abs(np.diag(matrix)).mean() + np.finfo(float).tiny
    try:
        cholesky(matrix + slack * np.eye(len(matrix)), overwrite_a=True, check_finite=False)
    except LinAlgError:
        eigenvalues = eigvalsh(matrix)
        raise IndefiniteKernelError(
            f"The kernel matrix is not positive semi-definite: its eigenvalues run from {eigenvalues[0]:.3g} "
            f"to {eigenvalues[-1]:.3g}, so it is not a covariance. A periodic function of Euclidean "
            "distance, as in K2, is one only for a single feature: kernels.Periodic suits any number. With a "
            "valid kernel, the cause is rounding error in features far from zero: standardise them."
        ) from None
