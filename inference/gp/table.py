"""The whole fit of a static table: one kernel as asked, or the default pool of ``models.MEMBERS``."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from driftbayes.models import MEMBERS, kernels

from ..numerics.arrays import Array
from . import pooling
from .copies import merge_copies
from .covariance import Hyperparameters
from .evidence import Labels
from .fit import fit_latent
from .members import Learner, Member, OnComponents, Prior, Searching, feature_relevance
from .missing import MOST_IMPUTED, impute
from .relevance import FEW_FEATURES, learn_hyperparameters
from .validation import Validation, Verdict, cross_validate

_MIXED_ROWS, _MIXED_ROWS_PER_FEATURE = 150, 3
"""Ranks are tried on a table with at least so many rows, if a column of three values or more is skewed."""
_SKEWED = 2.0  # as an exponential distribution is


@dataclass(frozen=True)
class Options:
    """What the user asked for. ``default`` means the pool, and a cross-validation with the fit."""

    default: bool
    ard: bool
    learn_kernel: bool
    sample: bool
    n_inducing: int | None

    @property
    def name(self) -> str:
        """The name of the member whose kernel is on the features themselves."""
        return "fixed" if not self.learn_kernel else "sparse" if self.ard else "shared"


@dataclass(frozen=True)
class Pool:
    """The fitted members, heaviest first, each class's offset, and the training rows with gaps filled."""

    members: tuple[Member, ...]
    offsets: NDArray[np.float64]
    X: NDArray[np.float64]
    labels: Labels
    validation: Validation | None

    def probabilities(self, X: Array) -> Array:
        """Return class probabilities of shape (n_rows, n_classes), for complete rows."""
        each = np.array([member.probabilities(X) for member in self.members])
        exponents = np.array([member.exponent for member in self.members])
        if exponents.tolist() == [1.0] and not self.offsets.any():
            return each[0]
        pooled = pooling.pool(np.log(each), exponents, self.labels.shares) + self.offsets
        return np.maximum(softmax(pooled, axis=1), np.finfo(float).tiny)

    def complete(self, X: Array, missing: NDArray[np.bool_]) -> Array:
        """Improve on the guesses at the ``missing`` entries, in place, from the other features in use."""
        return _complete(X, missing, self.X, [member.prior for member in self.members])


def fit_table(
    form: kernels.KernelForm,
    X: Array,
    missing: NDArray[np.bool_],
    labels: Labels,
    options: Options,
    rng: np.random.Generator,
) -> Pool:
    """Fit ``X``, which has first guesses at its ``missing`` entries. Better ones replace them in place."""
    learners: dict[str, Searching | OnComponents] = {}
    if options.default:
        distinct, counted = merge_copies(X, labels)
        n_varying, mixed = np.count_nonzero(np.ptp(X, axis=0)), _is_mixed(X)
        # Two searches among many features would take too long, and in a mixed table that on ranks is better.
        forms = {"sparse": form} if n_varying <= FEW_FEATURES or not mixed else {}
        if mixed:
            forms["ranked"] = kernels.KernelForm.of(MEMBERS["ranked"].kernel, X.shape[1])
        searches = {
            name: Searching(own, MEMBERS[name].on_ranks, X[distinct], counted, rng)
            for name, own in forms.items()
        }
        priors = [search.prior for search in searches.values()]
        _complete(X, missing, X, priors)
        learners |= searches
        # With few features the search weighs them all together, and its posterior needs no help.
        if n_varying > FEW_FEATURES:
            learners |= {name: OnComponents(name) for name, member in MEMBERS.items() if member.on_components}
            if len(priors[0].hyperparameters.columns) > 0.75 * n_varying:
                del learners["dense"]  # the search has kept nearly every feature
            X[:] = _imputed(X, missing, X, priors[-1].ranks)
        verdict = _validate(learners, X[distinct], counted, options, rng.spawn(1)[0])
    else:
        prior = _learn(form, X, labels, options, rng)
        _complete(X, missing, X, [prior])
        verdict = Verdict.alone(options.name, labels.n_classes)

    def fit_member(name: str) -> Member:
        own = learners[name](X[distinct], counted, rng, final=True) if learners else prior
        posterior, log_evidence = fit_latent(
            own.covariance,
            own.hyperparameters,
            own.project(X),
            labels,
            sample=options.sample,
            n_inducing=options.n_inducing,
            rng=rng,
            n_members=len(verdict.weights),
        )
        relevance = feature_relevance(own, X, labels, rng)
        return Member(
            name, own, posterior, log_evidence, relevance, verdict.exponents[name], verdict.weights[name], {}
        )

    members = sorted(map(fit_member, verdict.weights), key=lambda member: -member.weight)
    return Pool(tuple(members), verdict.offsets, X, labels, verdict.validation)


def validate_kernel(
    form: kernels.KernelForm, X: Array, labels: Labels, options: Options, rng: np.random.Generator
) -> Validation | None:
    """Cross-validate a single kernel, learning it again in each fold. None if no rows can be held out."""
    learners: dict[str, Learner] = {
        options.name: lambda X, labels, rng: _learn(form, X, labels, options, rng)
    }
    distinct, counted = merge_copies(X, labels)
    return _validate(learners, X[distinct], counted, options, rng).validation


def _is_mixed(X: Array) -> bool:
    if len(X) < max(_MIXED_ROWS, _MIXED_ROWS_PER_FEATURE * X.shape[1]):
        return False
    varying = X[:, ((X.min(axis=0) < X) & (X.max(axis=0) > X)).any(axis=0)]
    centred = (varying - varying.mean(axis=0)) / np.ptp(varying, axis=0)
    return bool((np.abs((centred**3).mean(axis=0)) > _SKEWED * centred.std(axis=0) ** 3).any())


def _learn(
    form: kernels.KernelForm, X: Array, labels: Labels, options: Options, rng: np.random.Generator
) -> Prior:
    if not options.learn_kernel:
        return Prior(form, Hyperparameters.as_given(form))
    return Prior(form, learn_hyperparameters(form, X, labels, options.ard, rng))


def _validate(
    learners: Mapping[str, Learner], X: Array, labels: Labels, options: Options, rng: np.random.Generator
) -> Verdict:
    return cross_validate(
        learners,
        X,
        labels,
        calibrate=len(learners) > 1,
        sample=options.sample,
        n_inducing=options.n_inducing,
        rng=rng,
    )


def _complete(X: Array, missing: NDArray[np.bool_], training: Array, priors: list[Prior]) -> Array:
    if not missing.any():
        return X
    ranks = next((prior.ranks for prior in priors if prior.ranks is not None), None)
    if X.shape[1] <= MOST_IMPUTED and any(prior.projection is not None for prior in priors):
        X[:] = _imputed(X, missing, training, ranks)
        return X
    for kept in (prior.hyperparameters.columns for prior in priors if prior.projection is None):
        own = ranks and kernels.Ranks(ranks.knots[kept], ranks.scores[kept])
        X[:, kept] = _imputed(X[:, kept], missing[:, kept], training[:, kept], own)
    return X


def _imputed(X: Array, missing: NDArray[np.bool_], training: Array, ranks: kernels.Ranks | None) -> Array:
    """Regress on ``ranks`` if there are any: a skewed column's mean is no typical value."""
    if ranks is None or not missing.any():
        return impute(X, missing, training)
    inverse = kernels.Ranks(ranks.scores, ranks.knots)
    return np.where(missing, inverse(impute(ranks(X), missing, ranks(training))), X)
