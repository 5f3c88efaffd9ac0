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

    Attributes
    ----------
    amplitude : float
    relevance : float
        Of a lone feature. Among k features it is smaller by ``sqrt(k)``, which keeps rows about one length
        scale apart.
    parameters : ndarray of shape (n_parameters,)
        Those of :attr:`KernelForm.parameters`.
    """

    amplitude: Any
    relevance: Any
    parameters: Any

    @classmethod
    def scaled_to(cls, form: KernelForm, X: NDArray[np.float64]) -> Self:
        """Expect latent values of about 3 that vary over the spread of ``X``, in any kernel's units."""
        typical_row = np.full((1, form.n_features), form.length_scale / np.sqrt(form.n_features))
        variance = form.kernel()(typical_row, diag=True)
        if pm.pytensorf.rvs_in_graph(variance):
            raise ValueError(
                "The kernel depends on a random variable. Give it numbers: they get priors here."
            )
        variance = float(variance.eval(mode="FAST_COMPILE")[0])
        spreads = X.std(axis=0)
        spread = np.sqrt(np.mean(spreads[spreads > 0] ** 2)) if spreads.any() else 1.0
        amplitude = 3 / np.sqrt(variance) if variance > 0 else 1.0
        return cls(float(amplitude), float(form.length_scale / spread), np.array([*form.parameters.values()]))

    def declare(
        self, n_features: Any, ard: bool, dims: Sequence[str | None] = (None, None)
    ) -> tuple[Any, ...]:
        """Add the hyperparameters to the current model. Return amplitude, relevance and kernel parameters."""
        amplitude = pm.LogNormal("amplitude", pt.log(self.amplitude), 1.0)
        typical = pm.LogNormal("typical_relevance", pt.log(self.relevance) - 0.5 * pt.log(n_features), 1.0)
        if ard:
            relevance = pm.HalfCauchy("relevance", typical, shape=(n_features,), dims=dims[0])
        else:
            relevance = pm.Deterministic("relevance", pt.full((n_features,), typical), dims=dims[0])
        if isinstance(self.parameters, np.ndarray) and self.parameters.size == 0:
            return amplitude, relevance, None
        return amplitude, relevance, pm.LogNormal("parameters", pt.log(self.parameters), 1.0, dims=dims[1])
