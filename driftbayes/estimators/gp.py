"""The Gaussian-process classifier for static tables."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, Self

import arviz_base
import arviz_stats
import numpy as np
import pandas as pd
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
from driftbayes.locks import exclusive
from driftbayes.models import UNLABELLED, kernels, softmax_gp

from .columns import warn
from .inputs import (
    Scaling,
    all_or_nothing,
    check_features,
    check_labels,
    check_training_labels,
    check_weights,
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
_CLEAR_LEAD = 2.0
"""Standard errors by which held-out rows must beat the class shares. Pure noise often leads by one."""
_FEWEST_TO_JUDGE, _FEWEST_IF_WIDE = 20, 10
"""Fewer held-out rows cannot tell a good classifier from a useless one. A wide table is judged sooner, since
some of its features separate so few rows by chance."""


class NoSkillWarning(UserWarning):
    """Under cross-validation the classifier did not clearly beat the class shares; see ``cv_scores_``.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     _ = db.GPClassifier(random_state=0).fit(np.ones((40, 2)), ["a", "b"] * 20)
    >>> caught[0].category.__name__
    'NoSkillWarning'
    """


@dataclass(frozen=True)
class _Fitted:
    """Everything that ``fit`` learns, as plain data."""

    scaling: Scaling
    standardize: bool
    fill: NDArray[np.float64]
    rows: NDArray[np.int64]
    options: gp.Options
    pool: gp.Pool


class GPClassifier(Checkpointable, ClassifierMixin, BaseEstimator):
    """Multiclass Gaussian-process classifier that finds the relevant features by itself.

    The model is :func:`driftbayes.models.softmax_gp`. With more than 20 features the default tries three
    priors for it: ``"sparse"`` for a few strong features, ``"dense"`` for many weak ones, and ``"whitened"``
    for signal in directions of small variance. A long table with skewed columns gets
    ``"ranked"``, a rougher kernel on their ranks. Cross-validation drops those that are clearly worse, and
    weighs and calibrates the others. Any other ``kernel``, ``ard=False`` or ``learn_kernel=False`` fits one
    GP and skips that.

    Rows with no label are left out, and a missing value is filled in from the row's other relevant features.
    Columns of text or of dtype ``category`` are categorical.

    Parameters
    ----------
    kernel : pm.gp.cov object or str, optional
        Any of :mod:`driftbayes.models.kernels`, of PyMC's or of your own, or a name such as ``"matern52"`` or
        ``"K1"``. None and ``"default"`` mean the pool, whose sparse member has a squared exponential plus a
        neural network.
    inference : {"auto", "laplace", "nuts"}, default "auto"
        ``"auto"`` sets the hyperparameters by Laplace's evidence, then samples the latent values.
        ``"laplace"`` skips the sampling: it is the fastest, and under-confident where classes separate well.
        ``"nuts"`` is the reference: it samples each member's latent values and hyperparameters.
    ard : bool, default True
        Whether to choose features and learn a relevance for each. If false, all share one.
    learn_kernel : bool, default True
        If false, the kernel is used exactly as given, on all features.
    standardize : bool, default True
        Whether to centre and scale the features first. A kernel's length scales are then in standard
        deviations.
    multi_class : {"softmax", "one_vs_rest"}, default "softmax"
        ``"one_vs_rest"`` fits a logistic GP for each class and normalises, as Oloyede and scikit-learn do.
    n_inducing : int, optional
        The number of inducing points. By default none up to 2,500 rows, and up to 512 beyond.
    nuts_options : dict, optional
        Passed to :func:`driftbayes.sample_reference`, such as ``{"draws": 4000}``.
    class_weight : "balanced" or dict, optional
        How many times a row of each class counts; 1 for a class that is not listed. ``"balanced"`` gives
        every class the same total. The probabilities are then those of a population so weighted.
    random_state : int, RandomState or Generator, optional
        One seed gives one result.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    n_features_in_ : int
        The number of columns of ``X``.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if all are text.
    relevance_ : ndarray of shape (n_features,)
        How fast the probabilities change along each column of ``X``: an inverse length scale, zero for
        a dropped feature, and under NUTS a posterior median. In a pool it is the members' weighted mean.
    log_marginal_likelihood_ : float
        Laplace's approximation for the heaviest member, at the hyperparameters' mode. Higher is better. Under
        ``"one_vs_rest"`` it is the mean over classes.
    kernel_ : pm.gp.cov object
        That member's kernel at that mode.
    members_ : pandas.DataFrame
        Each member's weight and held-out scores.
    cv_scores_ : pandas.DataFrame
        Held-out accuracy and log-loss, beside those of the majority class.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 30))
    >>> classifier = db.GPClassifier(random_state=0).fit(X, X[:, 3] * X[:, 7] > 0)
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
        class_weight: Literal["balanced"] | Mapping[Hashable, float] | None = None,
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
        self.class_weight = class_weight
        self.random_state = random_state

    @exclusive
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn from a table. If this fails, the classifier stays as it was.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_features)
            NaN or a mask marks a missing value.
        y : array-like of shape (n_rows,)
            Labels of at least two classes. ``None``, NaN, blank text or a mask marks a row without one.
        sample_weight : array-like of shape (n_rows,), optional
            How many times each row counts in the likelihood, so their size matters as well as their ratios.
            By default, once.

        Returns
        -------
        GPClassifier
            This classifier.

        Warns
        -----
        NoSkillWarning
            If the default predicts held-out rows no better than the class shares do.

        Examples
        --------
        >>> table = pd.DataFrame({"wind": ["N", "E", "S", "W"] * 4, "gust": np.arange(16.0) % 3})
        >>> classifier = db.GPClassifier(random_state=0).fit(table, table["wind"].isin(["N", "S"]))
        >>> classifier.predict(table[:4]).tolist()
        [True, False, True, False]
        """
        self._check_options()
        with all_or_nothing(self):
            matrix = check_features(self, X, first=True)
            codes, classes = check_training_labels(y, len(matrix))
            weights = check_weights(sample_weight, self.class_weight, codes, classes)
            rows = np.flatnonzero(codes != UNLABELLED if weights is None else weights > 0)
            self._check_size(len(rows), len(classes))
            self.classes_ = class_array(classes)
            self._form = kernels.KernelForm.of(self.kernel, matrix.shape[1])
            labels = gp.Labels(codes, len(classes), self.multi_class != "softmax", weights).take(rows)
            if weights is not None:  # a row of no weight has no say in the scaling either
                matrix = np.where(((weights == 0) & (codes != UNLABELLED))[:, None], np.nan, matrix)
            self._fit = self._infer(matrix, rows, labels)
            if self.inference == "nuts":
                self._replace_pool(members=tuple(map(self._refit_by_nuts, self._fit.pool.members)))
            self._summarise()
            self._warn_of_no_skill()
        return self

    @exclusive
    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return class probabilities, averaged over the posterior and pooled over the members.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_features)
            A frame's columns are matched by name.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            In the order of ``classes_``.

        Examples
        --------
        >>> classifier = db.GPClassifier(random_state=0).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
        >>> classifier.predict_proba([[3]]).round(1).tolist()
        [[0.5, 0.5]]
        """
        inputs = self._inputs(X)
        return self._fit.pool.probabilities(inputs)

    @exclusive
    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return each row's most probable class.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_features)
            As for :meth:`predict_proba`.

        Returns
        -------
        ndarray of shape (n_rows,)
            Labels, as they were given.

        Examples
        --------
        >>> classifier = db.GPClassifier(random_state=0).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
        >>> classifier.predict([[0.5], [7]]).tolist()
        ['a', 'b']
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    @exclusive
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy over the rows that have a label.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_features)
            As for :meth:`predict_proba`.
        y : array-like of shape (n_rows,)
            A class that was not trained on counts as wrong.
        sample_weight : array-like of shape (n_rows,), optional
            By default, equal.

        Returns
        -------
        float

        Examples
        --------
        >>> classifier = db.GPClassifier(random_state=0).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
        >>> classifier.score([[0], [3], [6]], ["a", None, "a"])
        0.5
        """
        best = self.predict_proba(X).argmax(axis=1)
        codes, _ = check_labels(y, len(best), self.classes_.tolist())
        if not (labelled := codes != UNLABELLED).any():
            raise ValueError("There are no labelled rows to score.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[labelled]
        return float(np.average((best == codes)[labelled], weights=weights))

    @exclusive
    def predict_latent(
        self, X: ArrayLike, *, member: str | None = None
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the posterior mean and standard deviation of one member's latent functions.

        Labels inform only the differences between classes, so under the softmax every standard deviation
        includes the prior's for their common level.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_features)
            As for :meth:`predict_proba`.
        member : str, optional
            A name in ``members_``. By default, the heaviest.

        Returns
        -------
        mean, sd : ndarray of shape (n_rows, n_classes)

        Examples
        --------
        >>> classifier = db.GPClassifier(random_state=0).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
        >>> mean, sd = classifier.predict_latent([[6]])
        >>> bool(mean[0, 1] > mean[0, 0])
        True
        """
        inputs, chosen = self._inputs(X), self._member(member)
        return chosen.posterior.moments(chosen.prior.covariance, chosen.prior.inputs(inputs))

    @property
    @exclusive
    def kernel_(self) -> pm.gp.cov.BaseCovariance:
        """The heaviest member's kernel at the hyperparameters' mode.

        It takes standardised features if ``standardize``, with each categorical column as its indicators.

        Examples
        --------
        >>> classifier = db.GPClassifier(random_state=0).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
        >>> classifier.kernel_.input_dim
        1
        """
        prior = self._member(None).prior
        at, relevance = prior.hyperparameters, np.zeros(prior.form.n_features)
        relevance[at.columns] = at.relevance
        kernel = at.amplitude**2 * kernels.ARD(prior.form.kernel(at.parameters), relevance)
        if prior.ranks is not None:
            return kernels.Ranked(kernel, prior.ranks)
        return kernel if prior.projection is None else kernels.Projected(kernel, prior.projection)

    @property
    @exclusive
    def members_(self) -> pd.DataFrame:
        """One row for each prior that was tried, heaviest first.

        ``weight`` is the member's share of the pooled log odds, and zero if it was dropped. ``exponent`` is
        the power to which its probabilities are raised: a total above 1 sharpens them. ``accuracy`` and
        ``log_loss`` are its own, once calibrated, on as many held-out ``rows`` as it predicted. They are NaN
        where there has been no cross-validation.

        Examples
        --------
        >>> X = np.random.default_rng(0).normal(size=(60, 30))
        >>> members = db.GPClassifier(random_state=0).fit(X, np.abs(X[:, 0]) > 0.7).members_
        >>> members["weight"].to_dict()
        {'sparse': 1.0, 'dense': 0.0, 'whitened': 0.0}
        """
        check_is_fitted(self)
        pool = self._fit.pool
        parts = {member.name: (member.weight, member.exponent) for member in pool.members}
        scores = {} if pool.validation is None else pool.validation.members
        names = pd.Index([*(parts | scores)], name="member")
        table = pd.DataFrame([parts.get(name, (0.0, 0.0)) for name in names], names, ["weight", "exponent"])
        return table.join(_score_table(scores))

    @property
    @exclusive
    def cv_scores_(self) -> pd.DataFrame:
        """Cross-validated ``accuracy`` and ``log_loss`` on so many ``rows``, beside the majority class.

        Each of five stratified folds chooses its own features, and the folds stop once enough rows have been
        predicted; a pool on a large table has one larger fold. The majority class gives every row the
        class shares. The default has these scores from ``fit``; any other kernel is cross-validated when they
        are first asked for. They are NaN if no class has two rows.

        Examples
        --------
        >>> X = np.r_[0:20, 40:50][:, None]
        >>> scores = db.GPClassifier(random_state=0).fit(X, X[:, 0] > 30).cv_scores_
        >>> scores["accuracy"].round(2).to_dict()
        {'GPClassifier': 1.0, 'majority class': 0.67}
        """
        check_is_fitted(self)
        fit = self._fit
        if fit.pool.validation is None:
            rng = np.random.default_rng(0)
            self._replace_pool(
                validation=gp.validate_kernel(self._form, fit.pool.X, fit.pool.labels, fit.options, rng)
            )
        found, names = self._fit.pool.validation, ["GPClassifier", "majority class"]
        scores = {} if found is None else dict(zip(names, (found.pooled, found.majority), strict=True))
        return _score_table(scores).reindex(names)

    @exclusive
    def to_pymc(self, member: str | None = None) -> pm.Model:
        """Return one member's model over the training rows, which NUTS samples.

        Parameters
        ----------
        member : str, optional
            A name in ``members_``. By default, the heaviest.

        Returns
        -------
        pm.Model
            Its ``feature`` dimension lists the kept features, or the member's principal components. The
            ``"ranked"`` member's rows are the scores of :class:`~driftbayes.models.kernels.Ranks`.

        Examples
        --------
        >>> classifier = db.GPClassifier(random_state=0).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
        >>> classifier.to_pymc().coords["class"]
        ('a', 'b')
        """
        prior, fit = self._member(member).prior, self._fit
        X, labels = fit.pool.X, fit.pool.labels
        if labels.one_vs_rest:
            raise ValueError("One-vs-rest is several models, not one. Fit with multi_class='softmax'.")
        _check_nuts_rows(len(X))
        return softmax_gp(
            X if prior.ranks is None else prior.ranks(X),
            self.classes_[labels.codes],
            prior.form.kernel(),
            ard=fit.options.ard and prior.projection is None,
            learn_kernel=fit.options.learn_kernel,
            columns=prior.hyperparameters.columns,
            feature_names=encoding_of(self).matrix_names.tolist(),
            projection=prior.projection,
            sample_weight=labels.weights,
            classes=self.classes_.tolist(),
        )

    @exclusive
    def to_datatree(self, member: str | None = None) -> xr.DataTree:
        """Return one member's posterior for ArviZ, with each training row's log likelihood.

        Parameters
        ----------
        member : str, optional
            A name in ``members_``. By default, the heaviest.

        Returns
        -------
        xarray.DataTree
            It holds ``latent`` (row, class). Under NUTS it also holds the hyperparameters and the sampler's
            statistics.

        Examples
        --------
        >>> classifier = db.GPClassifier(random_state=0).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
        >>> classifier.to_datatree()["posterior"]["latent"].dims
        ('chain', 'draw', 'row', 'class')
        """
        chosen, fit = self._member(member), self._fit
        prior, posterior, labels = chosen.prior, chosen.posterior, fit.pool.labels
        latent = posterior.at_training_rows(prior.covariance, prior.inputs(fit.pool.X))
        logits = log_expit(latent) if labels.one_vs_rest else latent
        log_likelihood = log_softmax(logits, axis=-1)[..., np.arange(len(fit.rows)), labels.codes]
        variables: dict[str, NDArray[Any]] = {"latent": latent}
        if len(posterior.hyperparameters) > 1:
            for name in ("amplitude", "typical_relevance", "relevance", "parameters"):
                draws = np.array([getattr(at, name) for at in posterior.hyperparameters])
                if draws.size:
                    variables[name] = draws.reshape(latent.shape[:2] + draws.shape[1:])
        groups = {
            "posterior": variables,
            "log_likelihood": {"label": labels.counts * log_likelihood},
            "observed_data": {"label": labels.codes},
            "sample_stats": chosen.sample_stats,
        }
        names = encoding_of(self).matrix_names if prior.projection is None else prior.projection.names
        return arviz_base.from_dict(
            {name: group for name, group in groups.items() if group},
            coords={
                "row": fit.rows,
                "class": self.classes_,
                "feature": np.asarray(names)[prior.hyperparameters.columns],
                "parameter": list(prior.form.parameters),
            },
            dims={
                "latent": ["row", "class"],
                "label": ["row"],
                "relevance": ["feature"],
                "parameters": ["parameter"],
            },
        )

    def loo(self, member: str | None = None) -> Any:
        """Return ArviZ's estimate of one member's leave-one-out log score, by importance sampling.

        The features were chosen with every row in sight, so on wide data it is optimistic. ``cv_scores_`` is
        not, and covers the whole pool.

        Parameters
        ----------
        member : str, optional
            A name in ``members_``. By default, the heaviest.

        Returns
        -------
        arviz_stats.utils.ELPDData
            With a value for each row.

        Examples
        --------
        >>> classifier = db.GPClassifier(learn_kernel=False, random_state=0).fit(np.c_[:40], [0, 1] * 20)
        >>> classifier.loo().elpd_i.shape
        (40,)
        """
        return arviz_stats.loo(self.to_datatree(member), pointwise=True)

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

    def _infer(self, X: NDArray[np.float64], rows: NDArray[np.int64], labels: gp.Labels) -> _Fitted:
        rng = np.random.default_rng(resolve_seed(self.random_state))
        usual = Scaling.of(X)
        # Distances between rows far from zero drown in rounding error, so centre wherever that is harmless.
        centre = usual.centre if self.standardize or self._form.stationary else np.zeros(X.shape[1])
        scaling = Scaling(centre, usual.scale if self.standardize else np.ones(X.shape[1]))
        fill = scaling(usual.centre)
        X = _rescale(X[rows], scaling, self.standardize)
        missing = np.isnan(X)
        np.copyto(X, fill, where=missing)
        unnamed = self.kernel is None or (isinstance(self.kernel, str) and self.kernel == "default")
        options = gp.Options(
            default=bool(unnamed and self.ard and self.learn_kernel),
            ard=bool(self.ard),
            learn_kernel=bool(self.learn_kernel),
            sample=self.inference != "laplace",
            n_inducing=None if self.n_inducing is None else int(self.n_inducing),
        )
        pool = gp.fit_table(self._form, X, missing, labels, options, rng)
        return _Fitted(scaling, bool(self.standardize), fill, rows, options, pool)

    def _refit_by_nuts(self, member: gp.Member) -> gp.Member:
        prior, model, seed = member.prior, self.to_pymc(member.name), resolve_seed(self.random_state)
        gp.start_at(model, prior.hyperparameters)
        # The step size adapts quickly, but relevance mixes slowly: one effective draw in about fifteen.
        options: dict[str, Any] = {"tune": 500, "draws": 2000, "target_accept": 0.95, "random_seed": seed}
        trace = driftbayes.sample_reference(model, **options | (self.nuts_options or {}))
        X = prior.project(self._fit.pool.X)
        posterior = gp.from_nuts(trace, prior.hyperparameters, X, np.random.default_rng(seed))
        median = gp.kept_relevance(prior.form, posterior.hyperparameters)
        return replace(
            member,
            posterior=posterior,
            relevance=median if prior.projection is None else member.relevance,
            sample_stats={
                str(name): values.values
                for name, values in trace["sample_stats"].data_vars.items()
                if values.ndim == 2 and values.dtype.kind in "biuf"
            },
        )

    def _replace_pool(self, **changes: Any) -> None:
        self._fit = replace(self._fit, pool=replace(self._fit.pool, **changes))

    def _member(self, name: str | None) -> gp.Member:
        check_is_fitted(self)
        members = {member.name: member for member in self._fit.pool.members}
        if name is not None and name not in members:
            raise ValueError(f"member must be one with weight, {list(members)}, not {name!r}.")
        return self._fit.pool.members[0] if name is None else members[name]

    def _summarise(self) -> None:
        members = self._fit.pool.members
        relevance = np.sum([member.weight * member.relevance for member in members], axis=0)
        self.relevance_ = encoding_of(self).by_column(relevance)
        self.log_marginal_likelihood_ = members[0].log_evidence

    def _warn_of_no_skill(self) -> None:
        found = self._fit.pool.validation
        if found is None or found.lead > _CLEAR_LEAD:
            return
        if found.pooled.rows >= (_FEWEST_IF_WIDE if len(found.members) > 1 else _FEWEST_TO_JUDGE):
            ours, majority = found.pooled, found.majority
            warn(
                f"The classifier is not clearly better than the majority class. On {ours.rows} held-out rows "
                f"its accuracy is {ours.accuracy:.0%} against {majority.accuracy:.0%}, and its log-loss "
                f"{ours.log_loss:.2f} against {majority.log_loss:.2f}. Check that the labels line up with "
                "the rows; otherwise more rows or other features are needed.",
                NoSkillWarning,
            )

    def _inputs(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return new rows as the members see them: scaled and complete."""
        check_is_fitted(self)
        fit = self._fit
        matrix = _rescale(check_features(self, X), fit.scaling, fit.standardize)
        missing = np.isnan(matrix)
        np.copyto(matrix, fit.fill, where=missing)
        return fit.pool.complete(matrix, missing)


def _score_table(scores: Mapping[str, gp.Score]) -> pd.DataFrame:
    return pd.DataFrame([*map(vars, scores.values())], list(scores), ["accuracy", "log_loss", "rows"], float)


def _check_nuts_rows(n_rows: int) -> None:
    if n_rows > MAX_NUTS_ROWS:
        raise LimitError(
            f"{n_rows:,} rows is past the exact PyMC model's limit of {MAX_NUTS_ROWS:,}. Fit a sample."
        )


def _rescale(X: NDArray[np.float64], scaling: Scaling, standardize: bool) -> NDArray[np.float64]:
    farthest = _FARTHEST if standardize else _FARTHEST_RAW
    return np.clip(scaling(X), -farthest, farthest)
