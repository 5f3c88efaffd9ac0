"""The kernels that PyMC lacks. Below, r is the distance between two rows in units of the length scale."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov
from scipy.linalg import eigh_tridiagonal

type Tensor = Any
"""A number, an array or a PyTensor variable."""

type Columns = Sequence[int] | None

_COINCIDENT = 1e-12
"""Squared distances below this are rounding error."""
_BELOW_ONE = np.float64(1 - 1e-14)
"""Keeps rounding error from pushing the argument of an arcsine past 1."""


class Kernel(cov.Covariance):
    """The two methods that PyMC asks of a kernel. Calling the kernel chooses between them."""

    def __init_subclass__(cls) -> None:
        for name in vars(cls).keys() & {"full", "diag"}:
            if inspect.isfunction(method := vars(cls)[name]):
                method.__doc__ = method.__doc__ or getattr(Kernel, name).__doc__

    def full(self, X: Tensor, Xs: Tensor = None) -> Tensor:
        """Return the covariance between two sets of rows.

        Parameters
        ----------
        X : array or tensor of shape (n_rows, input_dim)
            The first set.
        Xs : array or tensor of shape (n_others, input_dim), optional
            The second. By default, ``X``.

        Returns
        -------
        tensor of shape (n_rows, n_others)

        Examples
        --------
        >>> db.models.kernels.Linear(1).full(np.array([[1.0], [2.0]])).eval(mode="FAST_COMPILE").tolist()
        [[1.0, 2.0], [2.0, 4.0]]
        """
        raise NotImplementedError

    def diag(self, X: Tensor) -> Tensor:
        """Return each row's variance, without forming the matrix.

        Parameters
        ----------
        X : array or tensor of shape (n_rows, input_dim)
            The rows.

        Returns
        -------
        tensor of shape (n_rows,)

        Examples
        --------
        >>> db.models.kernels.Linear(1).diag(np.array([[1.0], [2.0]])).eval(mode="FAST_COMPILE").tolist()
        [1.0, 4.0]
        """
        raise NotImplementedError


class Linear(Kernel):
    """The linear kernel with a variance for each feature: ``sum_d variances[d] x[d] x'[d]``.

    Parameters
    ----------
    input_dim : int
        The number of features.
    variances : float or array of shape (n_active_dims,), default 1.0
        Of the slope along each feature.
    active_dims : sequence of int, optional
        The columns to use. By default, all.

    Examples
    --------
    >>> kernel = db.models.kernels.Linear(2, variances=[1.0, 0.25])
    >>> print(kernel(np.array([[1.0, 2.0], [3.0, 4.0]])).eval(mode="FAST_COMPILE")[0, 1].round(3))
    5.0
    """

    def __init__(self, input_dim: int, variances: Tensor = 1.0, active_dims: Columns = None) -> None:
        super().__init__(input_dim, active_dims)
        self.variances = pt.as_tensor_variable(variances)

    def full(self, X: Tensor, Xs: Tensor = None) -> Tensor:
        X, Xs = self._slice(X, Xs)
        return pt.dot(X * self.variances, (X if Xs is None else Xs).T)

    def diag(self, X: Tensor) -> Tensor:
        X, _ = self._slice(X)
        return pt.sum(pt.square(X) * self.variances, axis=1)


class NeuralNetwork(Linear):
    """The covariance of an infinitely wide layer of error-function units (Williams, 1998).

    With ``s(x, x') = 2 (bias_variance + sum_d variances[d] x[d] x'[d])``, it is
    ``arcsin(s(x, x') / sqrt((1 + s(x, x)) (1 + s(x', x'))))``.

    Parameters
    ----------
    input_dim : int
        The number of features.
    variances : float or array of shape (n_active_dims,), default 1.0
        Of the weights on each feature.
    bias_variance : float, default 1.0
        Of each unit's bias.
    active_dims : sequence of int, optional
        The columns to use. By default, all.

    Examples
    --------
    >>> kernel = db.models.kernels.NeuralNetwork(1, bias_variance=0.5)
    >>> print(kernel(np.array([[0.0], [0.0]])).eval(mode="FAST_COMPILE")[0, 1].round(3))
    0.524
    """

    def __init__(
        self,
        input_dim: int,
        variances: Tensor = 1.0,
        bias_variance: Tensor = 1.0,
        active_dims: Columns = None,
    ) -> None:
        super().__init__(input_dim, variances, active_dims)
        self.bias_variance = bias_variance

    def full(self, X: Tensor, Xs: Tensor = None) -> Tensor:
        left, right = (pt.sqrt(1 + self._self_product(rows)) for rows in (X, X if Xs is None else Xs))
        cosine = 2 * (self.bias_variance + super().full(X, Xs)) / left[:, None] / right[None, :]
        return pt.arcsin(_BELOW_ONE * cosine)

    def diag(self, X: Tensor) -> Tensor:
        product = self._self_product(X)
        return pt.arcsin(_BELOW_ONE * product / (1 + product))

    def _self_product(self, X: Tensor) -> Tensor:
        return 2 * (self.bias_variance + super().diag(X))


class _Radial(cov.Stationary):
    """A function of r that is exactly 1 at r = 0, with a finite gradient there, however sharp its peak."""

    def full_from_distance(self, dist: Tensor, squared: bool = False) -> Tensor:
        """Return the covariance at given distances.

        Parameters
        ----------
        dist : array or tensor
            In units of the length scale.
        squared : bool, default False
            Whether ``dist`` holds their squares.

        Returns
        -------
        tensor
            Of the same shape.

        Examples
        --------
        >>> kernel = db.models.kernels.GammaExponential(1, gamma=1.0)
        >>> kernel.full_from_distance(np.array([0.0, 1.0])).eval(mode="FAST_COMPILE").round(3).tolist()
        [1.0, 0.368]
        """
        square = dist if squared else pt.square(dist)
        apart = square > _COINCIDENT
        return pt.switch(apart, self._correlation(pt.sqrt(pt.switch(apart, square, 1.0))), 1.0)

    def _correlation(self, r: Tensor) -> Tensor:
        raise NotImplementedError


class Matern(_Radial):
    """The Matern kernel for any nu: ``2^(1 - nu) / Gamma(nu) z^nu K_nu(z)``, with ``z = sqrt(2 nu) r``.

    Parameters
    ----------
    input_dim : int
        The number of features.
    nu : float
        Positive. 0.5 is the exponential kernel, and infinity the squared exponential. Half-integers need no
        Bessel function, and are about ten times faster.
    ls : float or array of shape (n_active_dims,), default 1.0
        The length scale.
    active_dims : sequence of int, optional
        The columns to use. By default, all.

    Examples
    --------
    >>> kernel = db.models.kernels.Matern(1, nu=0.5, ls=2.0)
    >>> print(kernel(np.array([[0.0], [2.0]])).eval(mode="FAST_COMPILE")[0, 1].round(3))
    0.368
    """

    def __init__(self, input_dim: int, nu: float, ls: Tensor = 1.0, active_dims: Columns = None) -> None:
        if not nu > 0:
            raise ValueError(f"The Matern kernel needs nu > 0, not {nu}.")
        super().__init__(input_dim, ls, active_dims=active_dims)
        self.nu = float(nu)

    def _correlation(self, r: Tensor) -> Tensor:
        if self.nu > 25:
            return self._scale_mixture(r)
        # K_nu overflows near zero, so climb from an order in (0, 1] by Bessel's recurrence, which only adds.
        z = np.sqrt(2 * self.nu) * r
        steps = math.ceil(self.nu) - 1
        order = self.nu - steps
        lower, upper = self._bessel_form(order, z), self._bessel_form(order + 1, z)
        for step in range(1, steps):
            lower, upper = upper, upper + pt.square(z) * lower / (4 * (order + step) * (order + step - 1))
        return upper if steps else lower

    @staticmethod
    def _bessel_form(order: float, z: Tensor) -> Tensor:
        if order in (0.5, 1.5):
            return pt.exp(-z) * (1 if order == 0.5 else 1 + z)
        return np.float64(2 ** (1 - order) / math.gamma(order)) * z**order * pt.kve(order, z) * pt.exp(-z)

    def _scale_mixture(self, r: Tensor) -> Tensor:
        """Average squared exponentials over a Gamma(nu, nu) squared length scale, by Gaussian quadrature."""
        index = np.arange(12)
        nodes, vectors = eigh_tridiagonal(
            1 + 2 * index / self.nu, np.sqrt(index[1:] / self.nu * (1 + index[:-1] / self.nu))
        )
        terms = zip(vectors[0] ** 2, nodes, strict=True)
        return sum(weight * pt.exp(-0.5 / node * pt.square(r)) for weight, node in terms)


class GammaExponential(_Radial):
    """The gamma-exponential kernel, ``exp(-r^gamma)``.

    Parameters
    ----------
    input_dim : int
        The number of features.
    gamma : float
        In (0, 2]. Beyond 2 the function is not a covariance.
    ls : float or array of shape (n_active_dims,), default 1.0
        The length scale.
    active_dims : sequence of int, optional
        The columns to use. By default, all.

    Examples
    --------
    >>> kernel = db.models.kernels.GammaExponential(1, gamma=1.5)
    >>> print(kernel(np.array([[0.0], [1.0]])).eval(mode="FAST_COMPILE")[0, 1].round(3))
    0.368
    """

    def __init__(self, input_dim: int, gamma: float, ls: Tensor = 1.0, active_dims: Columns = None) -> None:
        if not 0 < gamma <= 2:
            raise ValueError(f"The gamma-exponential kernel needs 0 < gamma <= 2, not {gamma}.")
        super().__init__(input_dim, ls, active_dims=active_dims)
        self.gamma = float(gamma)

    def _correlation(self, r: Tensor) -> Tensor:
        return pt.exp(-(r**self.gamma))


class Periodic(cov.Periodic):
    """PyMC's periodic kernel, ``exp(-sum_d sin^2(pi (x[d] - x'[d]) / period) / (2 ls^2))``, in O(n^2) memory.

    Parameters
    ----------
    input_dim : int
        The number of features.
    period : float or array of shape (n_active_dims,)
        In the units of the features.
    ls : float or array of shape (n_active_dims,), default 1.0
        The length scale.
    active_dims : sequence of int, optional
        The columns to use. By default, all.

    Examples
    --------
    >>> kernel = db.models.kernels.Periodic(2, period=24.0, active_dims=[0])
    >>> print(kernel(np.array([[1.0, 5.0], [25.0, 7.0]])).eval(mode="FAST_COMPILE")[0, 1].round(3))
    1.0
    """

    def __init__(self, input_dim: int, period: Tensor, ls: Tensor = 1.0, active_dims: Columns = None) -> None:
        super().__init__(input_dim, period, ls, active_dims=active_dims)

    def full(self, X: Tensor, Xs: Tensor = None) -> Tensor:
        # On a circle of diameter 1, the chord between two phases is the sine of half their difference.
        X, Xs = self._slice(X, Xs)
        phase, other = (2 * np.pi * rows / self.period for rows in (X, X if Xs is None else Xs))
        chords = sum(self.square_dist(wave(phase) / 2, wave(other) / 2) for wave in (pt.cos, pt.sin))
        return self.full_from_distance(chords, squared=True)

    full.__doc__ = Kernel.full.__doc__


class RadialPeriodic(_Radial):
    """A periodic function of the Euclidean distance d: ``exp(-2 sin^2(pi d / period) / ls^2)``.

    This is scikit-learn's ``ExpSineSquared``, and part of Oloyede's K2. It is a covariance in one dimension
    only; with more, use :class:`Periodic`.

    Parameters
    ----------
    input_dim : int
        The number of features.
    period : float
        In the units of the features.
    ls : float, default 1.0
        The length scale within a period.
    active_dims : sequence of int, optional
        The columns to use. By default, all.

    Examples
    --------
    >>> kernel = db.models.kernels.RadialPeriodic(1, period=1.0, ls=1.3)
    >>> print(kernel(np.array([[0.0], [3.0]])).eval(mode="FAST_COMPILE")[0, 1].round(3))
    1.0
    """

    def __init__(self, input_dim: int, period: Tensor, ls: Tensor = 1.0, active_dims: Columns = None) -> None:
        super().__init__(input_dim, ls, active_dims=active_dims)
        self.period = period

    def _correlation(self, r: Tensor) -> Tensor:
        return pt.exp(-2 * pt.square(pt.sin(np.pi * r * self.ls / self.period) / self.ls))


class ARD(Kernel):
    """Automatic relevance determination for any kernel: ``kernel(relevance * x, relevance * x')``.

    Parameters
    ----------
    kernel : pm.gp.cov object
        The kernel of the rescaled rows.
    relevance : array of shape (input_dim,)
        An inverse length scale for each feature. Zero removes the feature.

    Examples
    --------
    >>> kernel = db.models.kernels.ARD(db.models.kernels.Linear(3), relevance=[1.0, 0.0, 0.5])
    >>> kernel(np.array([[1.0, 9.0, 2.0]])).eval(mode="FAST_COMPILE").tolist()
    [[2.0]]
    """

    def __init__(self, kernel: cov.BaseCovariance, relevance: Tensor) -> None:
        super().__init__(kernel.input_dim if isinstance(kernel, cov.Covariance) else len(relevance))
        self.kernel = kernel
        self.relevance = pt.as_tensor_variable(relevance)

    def full(self, X: Tensor, Xs: Tensor = None) -> Tensor:
        return self.kernel(X * self.relevance, None if Xs is None else Xs * self.relevance)

    def diag(self, X: Tensor) -> Tensor:
        return self.kernel(X * self.relevance, diag=True)
