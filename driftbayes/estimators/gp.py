"""The Gaussian-process classifier for static tables."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, Self

import arviz_base
import arviz_stats
import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_expit, log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

import driftbayes
from driftbayes.checkpoint import Checkpointable
from driftbayes.inference import gp
from driftbayes.limits import LimitError
from driftbayes.models import UNLABELLED, kernels, softmax_gp

from .inputs import (
    Scaling,
    all_or_nothing,
    check_features,
    check_labels,
    check_training_labels,
    class_array,
    encoding_of,
    resolve_seed,
)

MAX_ROWS = 250_000
MAX_CLASSES = 100
MAX_NUTS_ROWS = 1_000
MAX_INDUCING = 5_000
_FARTHEST = 12.0
"""Standardised values are cut off here, so that one wild row cannot swamp an unbounded kernel."""
_FARTHEST_RAW = 1e100
"""Other values are cut off here, so that their squares do not overflow."""


@dataclass(frozen=True)
class _Fit:
    """Everything that ``fit`` learns, as plain data."""

    scaling: Scaling
    standardize: bool
    fill: NDArray[np.float64]
    X: NDArray[np.float64]
    rows: NDArray[np.int64]
    labels: gp.Labels
    ard: bool
    learn_kernel: bool
    hyperparameters: gp.Hyperparameters
    posterior: gp.Posterior
    log_evidence: float
    sample_stats: dict[str, NDArray[Any]]


class GPClassifier(Checkpointable, ClassifierMixin, BaseEstimator):
    """Multiclass Gaussian-process classifier that finds the relevant features by itself.

    The model is :func:`driftbayes.models.softmax_gp`. Rows with no label are left out, and a missing value is
    filled in from the row's other relevant features.

    Parameters
    ----------
    kernel : pm.gp.cov object or str, optional
        Any of :mod:`driftbayes.models.kernels`, of PyMC's or of your own, or a name such as ``"matern52"`` or
        ``"K1"``. By default, squared exponential plus neural network.
    inference : {"auto", "laplace", "nuts"}
        ``"auto"`` sets the hyperparameters by Laplace's evidence, then samples the latent values.
        ``"laplace"`` skips the sampling: it is the fastest, and under-confident where classes separate well.
        ``"nuts"`` is the reference: it samples the latent values and the kept features' hyperparameters.
    ard : bool
        Whether to choose features and learn a relevance for each. If false, all share one.
    learn_kernel : bool
        If false, the kernel is used exactly as given, on all features.
    standardize : bool
        Whether to centre and scale the features first. A kernel's length scales are then in standard
        deviations.
    multi_class : {"softmax", "one_vs_rest"}
        ``"one_vs_rest"`` fits a logistic GP for each class and normalises, as Oloyede and scikit-learn do.
    n_inducing : int, optional
        The number of inducing points. By default none up to 2,500 rows, and up to 512 beyond.
    nuts_options : dict, optional
        Passed to :func:`driftbayes.sample_reference`, such as ``{"draws": 4000}``.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    relevance_ : ndarray of shape (n_features,)
        Inverse length scales, exactly zero for dropped features. Under NUTS, posterior medians.
    log_marginal_likelihood_ : float
        Laplace's approximation, at the hyperparameters' mode. Higher is better. Under ``"one_vs_rest"`` it is
        the mean over classes.
    kernel_ : pm.gp.cov object
        The kernel at that mode, for standardised features if ``standardize``.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 30))
    >>> classifier = GPClassifier(random_state=0).fit(X, X[:, 3] * X[:, 7] > 0)
    >>> np.flatnonzero(classifier.relevance_).tolist()
    [3, 7]
    """

    def __init__(
        self,
        kernel: pm.gp.cov.BaseCovariance | str | None = None,
        *,
        inference: Literal["auto", "laplace", "nuts"] = "auto",
        ard: bool = True,
        learn_kernel: bool = True,
        standardize: bool = True,
        multi_class: Literal["softmax", "one_vs_rest"] = "softmax",
        n_inducing: int | None = None,
        nuts_options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.kernel = kernel
        self.inference = inference
        self.ard = ard
        self.learn_kernel = learn_kernel
        self.standardize = standardize
        self.multi_class = multi_class
        self.n_inducing = n_inducing
        self.nuts_options = nuts_options
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn from ``X`` of shape (n_rows, n_features) and labels ``y`` of shape (n_rows,)."""
        self._check_options()
        with all_or_nothing(self):
            matrix = check_features(self, X, first=True)
            codes, classes = check_training_labels(y, len(matrix))
            rows = np.flatnonzero(codes != UNLABELLED)
            self._check_size(len(rows), len(classes))
            self.classes_ = class_array(classes)
            self._form = kernels.KernelForm.of(self.kernel, matrix.shape[1])
            self._fit = self._infer(
                matrix, rows, gp.Labels(codes[rows], len(classes), self.multi_class != "softmax")
            )
            if self.inference == "nuts":
                self._fit = self._refit_by_nuts()
            self._summarise()
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return posterior class probabilities of shape (n_rows, n_classes), in the order of ``classes_``."""
        inputs = self._inputs(X)
        return self._fit.posterior.probabilities(gp.Covariance.of(self._form), inputs)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return each row's most probable class."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy over the rows that have a label."""
        best = self.predict_proba(X).argmax(axis=1)
        codes, _ = check_labels(y, len(best), self.classes_.tolist())
        if not (labelled := codes != UNLABELLED).any():
            raise ValueError("There are no labelled rows to score.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[labelled]
        return float(np.average((best == codes)[labelled], weights=weights))

    def predict_latent(self, X: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the latent functions' posterior mean and standard deviation, each (n_rows, n_classes).

        Labels inform only the differences between classes, so under the softmax every standard deviation
        includes the prior's for their common level.
        """
        inputs = self._inputs(X)
        return self._fit.posterior.moments(gp.Covariance.of(self._form), inputs)

    @property
    def kernel_(self) -> pm.gp.cov.BaseCovariance:
        check_is_fitted(self)
        at = self._fit.hyperparameters
        relevance = np.zeros(self._form.n_features)
        relevance[at.columns] = at.relevance
        return at.amplitude**2 * kernels.ARD(self._form.kernel(at.parameters), relevance)

    def to_pymc(self) -> pm.Model:
        """Return the model over the training rows and the kept features, which NUTS samples."""
        check_is_fitted(self)
        fit = self._fit
        if fit.labels.one_vs_rest:
            raise ValueError("One-vs-rest is several models, not one. Fit with multi_class='softmax'.")
        _check_nuts_rows(len(fit.X))
        return softmax_gp(
            fit.X,
            self.classes_[fit.labels.codes],
            self._form.kernel(),
            ard=fit.ard,
            learn_kernel=fit.learn_kernel,
            columns=fit.hyperparameters.columns,
            feature_names=encoding_of(self).matrix_names.tolist(),
        )

    def to_datatree(self) -> xr.DataTree:
        """Return the posterior for ArviZ, with each training row's log likelihood.

        It holds ``latent`` (row, class). Under NUTS it also holds the hyperparameters and the sampler's
        statistics.
        """
        check_is_fitted(self)
        fit, posterior = self._fit, self._fit.posterior
        latent = posterior.at_training_rows(
            gp.Covariance.of(self._form), fit.X[:, fit.hyperparameters.columns]
        )
        logits = log_expit(latent) if fit.labels.one_vs_rest else latent
        log_likelihood = log_softmax(logits, axis=-1)[..., np.arange(len(fit.X)), fit.labels.codes]
        variables: dict[str, NDArray[Any]] = {"latent": latent}
        if len(posterior.hyperparameters) > 1:
            for name in ("amplitude", "typical_relevance", "relevance", "parameters"):
                draws = np.array([getattr(at, name) for at in posterior.hyperparameters])
                if draws.size:
                    variables[name] = draws.reshape(latent.shape[:2] + draws.shape[1:])
        groups = {
            "posterior": variables,
            "log_likelihood": {"label": log_likelihood.astype(np.float64)},
            "observed_data": {"label": fit.labels.codes},
            "sample_stats": fit.sample_stats,
        }
        names = encoding_of(self).matrix_names
        return arviz_base.from_dict(
            {name: group for name, group in groups.items() if group},
            coords={
                "row": fit.rows,
                "class": self.classes_,
                "feature": names[fit.hyperparameters.columns],
                "parameter": list(self._form.parameters),
            },
            dims={
                "latent": ["row", "class"],
                "label": ["row"],
                "relevance": ["feature"],
                "parameters": ["parameter"],
            },
        )

    def loo(self) -> Any:
        """Return ArviZ's estimate of the leave-one-out log score, by Pareto-smoothed importance sampling.

        The features were chosen with every row in sight, so on wide data it is optimistic: cross-validate
        there.
        """
        return arviz_stats.loo(self.to_datatree(), pointwise=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _check_options(self) -> None:
        choices = {
            "inference": ("auto", "laplace", "nuts"),
            "multi_class": ("softmax", "one_vs_rest"),
            **dict.fromkeys(("ard", "learn_kernel", "standardize"), (True, False)),
        }
        for name, valid in choices.items():
            if getattr(self, name) not in valid:
                raise ValueError(f"{name} must be one of {valid}, not {getattr(self, name)!r}.")
        count = self.n_inducing
        if count is not None and (
            isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= MAX_INDUCING
        ):
            raise ValueError(f"n_inducing must be a whole number from 1 to {MAX_INDUCING:,}, not {count!r}.")
        if self.inference == "nuts" and (self.multi_class != "softmax" or count is not None):
            raise ValueError("NUTS samples the exact softmax model: leave multi_class and n_inducing alone.")
        if self.inference != "nuts" and self.nuts_options:
            raise ValueError(f"nuts_options have no effect with inference={self.inference!r}.")

    def _check_size(self, n_rows: int, n_classes: int) -> None:
        if n_rows > MAX_ROWS:
            raise LimitError(
                f"{n_rows:,} labelled rows is past the GP's limit of {MAX_ROWS:,}. Fit a sample."
            )
        if n_classes > MAX_CLASSES:
            raise LimitError(
                f"{n_classes} classes is past the GP's limit of {MAX_CLASSES}. Merge rare classes."
            )
        if self.inference == "nuts":
            _check_nuts_rows(n_rows)
        count, latents = min(self.n_inducing or 0, n_rows), n_classes if self.multi_class == "softmax" else 2
        if count * n_rows * (latents if count == n_rows else 1) > 2e8 or (
            count < n_rows and count * latents > 15e3
        ):
            raise LimitError(f"n_inducing={count:,} needs several GB here. Lower it, or leave it unset.")

    def _infer(self, X: NDArray[np.float64], rows: NDArray[np.int64], labels: gp.Labels) -> _Fit:
        rng = np.random.default_rng(resolve_seed(self.random_state))
        usual = Scaling.of(X)
        # Distances between rows far from zero drown in rounding error, so centre wherever that is harmless.
        centre = usual.centre if self.standardize or self._form.stationary else np.zeros(X.shape[1])
        scaling = Scaling(centre, usual.scale if self.standardize else np.ones(X.shape[1]))
        fill = scaling(usual.centre)
        X = _rescale(X[rows], scaling, self.standardize)
        missing = np.isnan(X)
        np.copyto(X, fill, where=missing)
        if self.learn_kernel:
            at = gp.learn_hyperparameters(self._form, X, labels, self.ard, rng)
        else:
            at = gp.Hyperparameters.as_given(self._form)
        X[:, at.columns] = gp.impute(X[:, at.columns], missing[:, at.columns], X[:, at.columns])
        posterior, log_evidence = gp.fit_latent(
            gp.Covariance.of(self._form),
            at,
            X,
            labels,
            sample=self.inference == "auto",
            n_inducing=self.n_inducing,
            rng=rng,
        )
        return _Fit(
            scaling=scaling,
            standardize=bool(self.standardize),
            fill=fill,
            X=X,
            rows=rows,
            labels=labels,
            ard=bool(self.ard),
            learn_kernel=bool(self.learn_kernel),
            hyperparameters=at,
            posterior=posterior,
            log_evidence=log_evidence,
            sample_stats={},
        )

    def _refit_by_nuts(self) -> _Fit:
        fit, model, seed = self._fit, self.to_pymc(), resolve_seed(self.random_state)
        gp.start_at(model, fit.hyperparameters)
        # The step size adapts quickly, but relevance mixes slowly: one effective draw in about fifteen.
        options: dict[str, Any] = {"tune": 500, "draws": 2000, "target_accept": 0.95, "random_seed": seed}
        trace = driftbayes.sample_reference(model, **options | (self.nuts_options or {}))
        return replace(
            fit,
            posterior=gp.from_nuts(trace, fit.hyperparameters, fit.X, np.random.default_rng(seed)),
            sample_stats={
                str(name): values.values
                for name, values in trace["sample_stats"].data_vars.items()
                if values.ndim == 2 and values.dtype.kind in "biuf"
            },
        )

    def _summarise(self) -> None:
        draws = self._fit.posterior.hyperparameters
        relevance = np.zeros(self._form.n_features)
        relevance[draws[0].columns] = np.median([at.relevance for at in draws], axis=0)
        self.relevance_ = encoding_of(self).by_column(relevance * self._form.sensitivity)
        self.log_marginal_likelihood_ = self._fit.log_evidence

    def _inputs(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return new rows as the kernel sees them: scaled, complete, and only the kept columns."""
        check_is_fitted(self)
        fit, columns = self._fit, self._fit.hyperparameters.columns
        matrix = _rescale(check_features(self, X), fit.scaling, fit.standardize)[:, columns]
        missing = np.isnan(matrix)
        if not missing.any():
            return matrix
        return gp.impute(np.where(missing, fit.fill[columns], matrix), missing, fit.X[:, columns])


def _check_nuts_rows(n_rows: int) -> None:
    if n_rows > MAX_NUTS_ROWS:
        raise LimitError(
            f"{n_rows:,} rows is past the exact PyMC model's limit of {MAX_NUTS_ROWS:,}. Fit a sample."
        )


def _rescale(X: NDArray[np.float64], scaling: Scaling, standardize: bool) -> NDArray[np.float64]:
    farthest = _FARTHEST if standardize else _FARTHEST_RAW
    return np.clip(scaling(X), -farthest, farthest)
