"""One softmax GP from its declaration to its predictions, on all the rows or on a fold's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftbayes.models import MEMBERS, kernels

from ..numerics.arrays import Array
from .covariance import Covariance, Hyperparameters
from .evidence import Labels
from .laplace import exact_mode
from .posterior import Posterior
from .relevance import Problem

_SLOPE_ROWS = 300
_MANY_ROWS, _ROWS_PER_FEATURE = 500, 40
"""A fold with so many rows, and so many for each kept feature, does not search again."""


@dataclass(frozen=True)
class Prior:
    """A GP prior on the features: a kernel at fixed hyperparameters, perhaps behind a projection or ranks."""

    form: kernels.KernelForm
    hyperparameters: Hyperparameters
    projection: kernels.Projection | None = None
    ranks: kernels.Ranks | None = None

    @property
    def covariance(self) -> Covariance:
        return Covariance.of(self.form)

    def project(self, X: Array) -> Array:
        """Return the columns from which the hyperparameters choose."""
        transform = self.projection or self.ranks
        return X if transform is None else transform(X)

    def inputs(self, X: Array) -> Array:
        """Return rows as the kernel sees them."""
        return self.project(X)[:, self.hyperparameters.columns]


@dataclass(frozen=True)
class Member:
    """A fitted softmax GP, and its part in the pool.

    Attributes
    ----------
    name : str
    prior : Prior
    posterior : Posterior
    log_evidence : float
    relevance : ndarray of shape (n_features,)
    exponent : float
        Its power in the pool.
    weight : float
        Its share of the pool's log odds.
    sample_stats : dict
        Of NUTS, if that made the posterior.
    """

    name: str
    prior: Prior
    posterior: Posterior
    log_evidence: float
    relevance: NDArray[np.float64]
    exponent: float
    weight: float
    sample_stats: dict[str, NDArray[Any]]

    def probabilities(self, X: Array) -> Array:
        """Return this member's own class probabilities."""
        return self.posterior.probabilities(self.prior.covariance, self.prior.inputs(X))


type Learner = Callable[[Array, Labels, np.random.Generator], Prior]
"""Makes every choice that depends on the training rows, so that a fold can make them again."""


class Searching:
    """The learner of a member that chooses its features, as they are or as ranks.

    It is first given all the rows. A fold then searches again, for as many rounds as were of use there,
    unless it has so many rows that those held out can hardly have swayed the choice.
    """

    def __init__(
        self, form: kernels.KernelForm, on_ranks: bool, X: Array, labels: Labels, rng: np.random.Generator
    ) -> None:
        self._form, ranks = form, kernels.Ranks.of(X) if on_ranks else None
        at, self._rounds = Problem(form, X if ranks is None else ranks(X), labels, rng).choose_features()
        self.prior = Prior(form, at, ranks=ranks)

    def __call__(self, X: Array, labels: Labels, rng: np.random.Generator, final: bool = False) -> Prior:
        n_kept = len(self.prior.hyperparameters.columns)
        if final or len(X) >= max(_MANY_ROWS, _ROWS_PER_FEATURE * n_kept):
            return self.prior
        ranks = None if self.prior.ranks is None else kernels.Ranks.of(X)
        problem = Problem(self._form, X if ranks is None else ranks(X), labels, rng, rough=True)
        return Prior(self._form, problem.choose_features(self._rounds)[0], ranks=ranks)


class OnComponents:
    """The learner of a member whose kernel is on principal components, all of one relevance.

    Each call finds the components anew. The three or four hyperparameters are too few to overfit, so those of
    the first fold serve the later ones, and start the ``final`` fit.
    """

    def __init__(self, name: str) -> None:
        self._declared = MEMBERS[name]
        self._form = kernels.KernelForm.of(self._declared.kernel, 1)
        self._at: Hyperparameters | None = None

    def __call__(self, X: Array, labels: Labels, rng: np.random.Generator, final: bool = False) -> Prior:
        projection = kernels.Projection.of(X, self._declared.whiten)
        width = projection.loadings.shape[1]
        form = kernels.KernelForm(self._form.tree, width)
        if self._at is None or final:
            self._at = Problem(form, projection(X), labels, rng, rough=True).share_relevance(self._at)
            return Prior(form, self._at, projection)
        return Prior(form, self._at.sharing(np.arange(width)), projection)


def kept_relevance(form: kernels.KernelForm, draws: list[Hyperparameters]) -> Array:
    """Return each feature's inverse length scale: the median over ``draws``, and zero if it was dropped."""
    relevance = np.zeros(form.n_features)
    relevance[draws[0].columns] = np.median([at.relevance for at in draws], axis=0)
    return relevance * form.sensitivity


def feature_relevance(prior: Prior, X: Array, labels: Labels, rng: np.random.Generator) -> Array:
    """Return how fast the latent functions change along each feature.

    Behind a projection the prior's length scales say nothing about the labels. There it is the root mean
    square slope of the posterior mode, scaled so that rows are about one length scale apart, as a priori.
    """
    at = prior.hyperparameters
    if prior.projection is None:
        return kept_relevance(prior.form, [at])
    rows = labels.shuffled_rows(rng)[: 4 * _SLOPE_ROWS]
    inputs, labels = prior.inputs(X[rows]), labels.take(rows)
    coefficients, *_ = exact_mode(prior.covariance(at, inputs), labels.counts[:, None] * labels.one_hot)
    where = inputs[: max(_SLOPE_ROWS // labels.n_classes, 20)]
    slopes = np.vstack([prior.covariance.slopes(column, at, inputs, where) for column in coefficients.T])
    sizes = np.linalg.norm(prior.projection.loadings[:, at.columns] @ slopes.T, axis=1)
    return sizes / (np.linalg.norm(sizes * X.std(axis=0)) + 1e-300)
