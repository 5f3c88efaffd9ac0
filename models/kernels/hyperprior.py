"""Priors on a kernel's amplitude, its relevance for each feature, and its other parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray

from .form import KernelForm


@dataclass(frozen=True)
class Hyperprior:
    """The prior of a kernel's hyperparameters, given by its medians.

    Parameters
    ----------
    amplitude : float
        The factor on the latent function.
    relevance : float
        Of a lone feature. Among k features it is smaller by ``sqrt(k)``, which keeps rows about one length
        scale apart.
    parameters : ndarray of shape (n_parameters,)
        Those of :attr:`KernelForm.parameters`.

    Examples
    --------
    >>> db.models.kernels.Hyperprior(amplitude=3.0, relevance=1.0, parameters=np.empty(0)).amplitude
    3.0
    """

    amplitude: Any
    relevance: Any
    parameters: Any

    @classmethod
    def scaled_to(cls, form: KernelForm, X: NDArray[np.float64]) -> Self:
        """Expect latent values of about 3 that vary over the spread of ``X``, in any kernel's units.

        Parameters
        ----------
        form : KernelForm
            The kernel.
        X : ndarray of shape (n_rows, n_features)
            Finite training rows.

        Returns
        -------
        Hyperprior

        Examples
        --------
        >>> form = db.models.kernels.KernelForm.of("squared_exponential", 1)
        >>> prior = db.models.kernels.Hyperprior.scaled_to(form, np.array([[-10.0], [10.0]]))
        >>> prior.amplitude, prior.relevance
        (3.0, 0.1)
        """
        variance = form.variance
        spreads = X.std(axis=0)
        spread = np.sqrt(np.mean(spreads[spreads > 0] ** 2)) if spreads.any() else 1.0
        amplitude = 3 / np.sqrt(variance) if variance > 0 else 1.0
        return cls(float(amplitude), float(form.length_scale / spread), np.array([*form.parameters.values()]))

    def declare(
        self, n_features: Any, ard: bool, dims: Sequence[str | None] = (None, None)
    ) -> tuple[Any, ...]:
        """Add the hyperparameters to the current model.

        Parameters
        ----------
        n_features : int or tensor
            How many features are in use.
        ard : bool
            Whether each has a relevance of its own.
        dims : pair of str or None, default (None, None)
            The model's dimensions for features and for kernel parameters.

        Returns
        -------
        amplitude, relevance, parameters : tensor
            The last is None if the kernel has no parameters.

        Examples
        --------
        >>> with pm.Model() as model:
        ...     _ = db.models.kernels.Hyperprior(3.0, 1.0, np.empty(0)).declare(4, ard=True)
        >>> [variable.name for variable in model.free_RVs]
        ['amplitude', 'typical_relevance', 'relevance']
        """
        amplitude = pm.LogNormal("amplitude", pt.log(self.amplitude), 1.0)
        typical = pm.LogNormal("typical_relevance", pt.log(self.relevance) - 0.5 * pt.log(n_features), 1.0)
        if ard:
            relevance = pm.HalfCauchy("relevance", typical, shape=(n_features,), dims=dims[0])
        else:
            relevance = pm.Deterministic("relevance", pt.full((n_features,), typical), dims=dims[0])
        if isinstance(self.parameters, np.ndarray) and self.parameters.size == 0:
            return amplitude, relevance, None
        return amplitude, relevance, pm.LogNormal("parameters", pt.log(self.parameters), 1.0, dims=dims[1])
