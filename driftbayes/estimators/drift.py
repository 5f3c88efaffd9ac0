"""The default classifier for drifting streams."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import entr, softmax
from sklearn.base import clone
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

import driftbayes
from driftbayes import models
from driftbayes.inference import accounts, mixture
from driftbayes.limits import LimitError
from driftbayes.locks import exclusive

from .history import TRACK_DIMS, Record
from .inputs import Scaling, check_class_names, class_factors, encoding_of
from .own_estimator import OwnEstimator
from .stream import ACCURACY_FELL, Absorbed, Codes, Matrix, StreamClassifier

if TYPE_CHECKING:
    import pymc as pm

MAX_TRACKED_FEATURES = 512
_NO_COLUMNS = np.empty(0, dtype=np.int64)
# The standard deviation of a pool's accuracy, where no label has checked it, is the sum of these:
_USUAL_DOUBT = 0.03
_DOUBT_OF_DISAGREEMENT = 0.35  # times the share of the accounts' weight that favours another answer
_DOUBT_OF_STRANGENESS = 0.25  # times the share of rows that are unlike the labelled ones
_NO_WEIGHTS = {f"weight_{name}": 0.0 for name in accounts.constants.ACCOUNTS}


class DriftState(NamedTuple):
    """The accounts of the stream, and the watch on any columns that they leave out."""

    follower: accounts.Follower
    watch: mixture.features.Watch | None
    classes: Sequence[Hashable] = ()  # the labels themselves, to which the user's estimator is fitted

    @property
    def tracker(self) -> mixture.TrackerState:
        return self.follower.tracker


class DriftClassifier(StreamClassifier[DriftState]):
    """Follow drifting classes from one labelled batch, with nothing to tune.

    A tracker filters :func:`driftbayes.models.drifting_gaussians` by a beam search over its structure and
    drift scales. Where that model holds, the tracker answers alone. Elsewhere it is weighed against other
    accounts of what has happened, which use a Gaussian process, a forest or your own classifier: everything
    shifted and rescaled together, the shares changed, the boundary moved, or nothing did. Weights follow from
    how well each account has predicted the rows, and by stacking from any labels, which also calibrate the
    answer. ``health_`` has them, and the accuracy to expect, at each step.

    Parameters
    ----------
    estimator : scikit-learn classifier, optional
        Your own model, as one more account. It needs ``predict_proba``. Copies of it are fitted to the
        labelled rows so far; wrap it in ``FrozenEstimator`` to use it as it is. A checkpoint holds no code,
        so pass it to ``load`` again.
    class_weight : "balanced" or dict, optional
        How many times a row of each class counts; 1 for a class that is not listed. ``"balanced"`` gives
        every class the same total among the labels so far. The probabilities are those of a population so
        weighted.
    covariance : {"spherical", "diagonal", "pooled", "full"}, optional
        Pins the components' covariance structure.
    components : int or sequence of int, optional
        Pins their number, for all classes or for each.
    tail_df : float, optional
        Pins their Student-t degrees of freedom; ``np.inf`` is Gaussian.
    mean_drift, velocity_drift, variance_drift, share_drift, common_drift : float, optional
        Pin a choice, with the meaning that it has in the model. What is not pinned is learned, and may change
        as the stream goes on. Accounts that contradict a pin are left out. With all eight pinned there is
        just that model's filter, which is several times faster.
    cautious : bool, optional
        True: unlabelled rows only move all classes together. False: the tracker always answers alone. By
        default the data decide.
    features : "auto", "all", or sequence of names or positions, default "auto"
        What to track. ``"auto"`` leaves out constant columns and, if features are many for the labelled rows,
        keeps those that a :class:`GPClassifier` finds relevant. It revisits the choice as the stream goes on.
    label_window : int, default 10
        How many steps late ``add_labels`` may be. That many batches are kept in memory.
    history : int, default 1000
        How many steps ``to_datatree`` and ``health_`` reach back.
    random_state : int, Generator or None, default None
        One seed gives one result.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The first batch's classes in sorted order, then later ones in the order of their arrival.
    n_features_in_ : int
        The number of features in the first batch.
    feature_names_in_ : ndarray of shape (features,)
        Their names, if that batch was a DataFrame.
    step_ : int
        The number of the latest batch. The one given to ``fit`` is step 0.
    health_ : DataFrame
        Each recent step's ``expected_accuracy``, the accounts' weights and any ``warning``.
    hypotheses_ : DataFrame
        The live hypotheses and their weights, the leading one first.
    tracked_features_ : ndarray
        The names, or else the positions, of the columns in use.

    Examples
    --------
    >>> stream = db.simulate.rotating(steps=5, rotation=0.2, random_seed=0)
    >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
    >>> probabilities = [clf.update(X) for X in stream.X[1:]]
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = StreamClassifier._parameter_constraints | {
        "estimator": [HasMethods(["fit", "predict_proba"]), None],
        "class_weight": [StrOptions({"balanced"}), Mapping, None],
        "covariance": [StrOptions(set(models.COVARIANCES)), None],
        "components": [Interval(Integral, 1, mixture.MOST_COMPONENTS, closed="both"), "array-like", None],
        "tail_df": [Interval(Real, 0, np.inf, closed="right"), None],
        "mean_drift": [Interval(Real, 0, 1e3, closed="both"), None],
        "velocity_drift": [Interval(Real, 0, 1e3, closed="both"), None],
        "variance_drift": [Interval(Real, 0, 1, closed="both"), None],
        "share_drift": [Interval(Real, 0, 10, closed="both"), None],
        "common_drift": [Interval(Real, 0, 1, closed="both"), None],
        "cautious": ["boolean", None],
        "features": [StrOptions({"auto", "all"}), "array-like"],
    }
    _record_dims = TRACK_DIMS
    _learns_categories = True
    _warnings: ClassVar[Mapping[str, str]] = {
        "accuracy_fell": ACCURACY_FELL,
        "may_swap": "Classes overlap enough for their tracks to swap. Label a few rows once they part.",
        "fits_no_class": "Many rows fit no class. Label a few: it may be a new class, a fault or a jump.",
        "unlike": "Many rows are unlike any labelled row, in {columns}. Label a few: it may be a new class, "
        "a fault or a new situation.",
        "rigid": "The labelled classes are not separate clusters, so unlabelled rows mostly move all classes "
        "together. Any other drift needs labels.",
    }

    def __init__(
        self,
        *,
        estimator: Any = None,
        class_weight: Any = None,
        covariance: str | None = None,
        components: Any = None,
        tail_df: float | None = None,
        mean_drift: float | None = None,
        velocity_drift: float | None = None,
        variance_drift: float | None = None,
        share_drift: float | None = None,
        common_drift: float | None = None,
        cautious: bool | None = None,
        features: Any = "auto",
        label_window: int = 10,
        history: int = 1000,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.class_weight = class_weight
        self.covariance = covariance
        self.components = components
        self.tail_df = tail_df
        self.mean_drift = mean_drift
        self.velocity_drift = velocity_drift
        self.variance_drift = variance_drift
        self.share_drift = share_drift
        self.common_drift = common_drift
        self.cautious = cautious
        self.features = features
        self.label_window = label_window
        self.history = history
        self.random_state = random_state

    @exclusive
    def novelty(self, X: Any, steps_ahead: float = 0) -> NDArray[np.float64]:
        """Score each row by ``-log10`` of the share of its nearest class that lies as far out.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            With the columns that ``fit`` was given.
        steps_ahead : float, default 0
            0 is for rows of the latest batch. They are judged by what was forecast before that batch, since a
            class that has absorbed strange rows has stretched to fit them.

        Returns
        -------
        ndarray of shape (rows,)
            2 is one row in 100.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> (clf.novelty([[3.0, 0.0], [40.0, 40.0]]) > 3).tolist()
        [False, True]
        """
        return self._novelty(self._checked(X), self._checked_horizon(steps_ahead))

    def _novelty(self, X: Matrix, steps_ahead: float) -> NDArray[np.float64]:
        judge = latest = self._steps[-1]
        if steps_ahead == 0 and latest.index > 0:
            judge, steps_ahead = self._steps[-2], latest.dt
        return mixture.novelty(judge.state.tracker, X, steps_ahead)

    @property
    @exclusive
    def hypotheses_(self) -> pd.DataFrame:
        """A DataFrame of the tracker's live hypotheses and their weights, the leading one first.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> round(float(clf.hypotheses_["weight"].sum()), 6)
        1.0
        """
        check_is_fitted(self)
        tracker = self._steps[-1].state.tracker
        members = tracker.reported
        table = pd.DataFrame([_assumptions(member) for member in members])
        weights = np.exp([member.log_weight for member in members])
        table.insert(0, "weight", weights / weights.sum())
        return table

    @property
    @exclusive
    def tracked_features_(self) -> NDArray[Any]:
        """The names, or else the positions, of the columns in use.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.tracked_features_.tolist()
        [0, 1]
        """
        check_is_fitted(self)
        return self._feature_names()[self._steps[-1].state.tracker.view.columns]

    def _fit(self, X: Any, y: Any, declared: Any) -> Matrix:
        self._validate_params()
        self._template = None if self.estimator is None else clone(self.estimator)
        probabilities = super()._fit(X, y, declared)
        if own := self._own_estimator(self._classes):
            own.check_categories(X, self._steps[-1].X)
        if isinstance(self.class_weight, Mapping):
            check_class_names(self.class_weight, self._classes)
        return probabilities

    def _start(self, X: Matrix, labels: Codes, seed: int, classes: list[Hashable]) -> Absorbed[DriftState]:
        pins, measured = self._pins(len(classes)), X[:, : encoding_of(self).width]
        if self._template is not None and pins.cautious is False:
            raise ValueError(
                "With cautious=False the tracker answers alone, so an estimator would go unused."
            )
        if isinstance(self.features, str) and self.features == "auto":
            columns, watch = mixture.features.first_choice(measured, labels, partial(_relevance, seed=seed))
        else:
            columns, watch = self._chosen_columns(), None
        view, fit = _view(X, columns, pins), self._own_estimator(classes)
        follower, report, held_out = accounts.start(
            self._in_use(X, view, watch), labels, view, pins, seed, fit, categorical=X.shape != measured.shape
        )
        return _absorbed(DriftState(follower, watch, classes), report)._replace(held_out=held_out)

    def _advance(
        self, state: DriftState, X: Matrix, labels: Codes, dt: float, classes: list[Hashable]
    ) -> Absorbed[DriftState]:
        fit, watch = self._own_estimator(classes), state.watch
        X = self._in_use(X, state.tracker.view, watch)
        follower, report = accounts.advance(state.follower, X, labels, dt, fit)
        if watch is not None:
            tracker, relevance = follower.tracker, partial(_relevance, seed=follower.tracker.seed)
            watch, columns, membership = mixture.features.revisit(
                tracker, watch, X[:, : len(watch.score)], labels, report.probabilities.T, relevance
            )
            if columns is not None:
                follower = accounts.retrack(follower, _view(X, columns, tracker.pins), X, membership)
                report = report._replace(probabilities=accounts.probabilities(follower, X, 0.0, fit))
        return _absorbed(DriftState(follower, watch, classes), report)

    def _probabilities(self, state: DriftState, X: Matrix, steps_ahead: float) -> Matrix:
        X = self._in_use(X, state.tracker.view, state.watch)
        return accounts.probabilities(state.follower, X, steps_ahead, self._own_estimator(state.classes))

    def _in_use(self, X: Matrix, view: mixture.View, watch: mixture.features.Watch | None) -> Matrix:
        """Blank the columns that ``features`` leaves out, since the forests would otherwise see them."""
        encoding = encoding_of(self)
        if watch is not None or len(view.columns) == encoding.width:
            return X
        used = np.isin(np.arange(encoding.width), view.columns)
        return np.where(
            [*used, *(used[encoding.sources == at].any() for at in encoding.categories)], X, np.nan
        )

    def _own_estimator(self, classes: Sequence[Hashable]) -> OwnEstimator | None:
        if self._template is None:
            return None
        return OwnEstimator(self._template, encoding_of(self), classes, self._seed)

    def _hedge(self, state: DriftState) -> float:
        return 0.0 if state.follower.pool is None else state.follower.pool.blend.hedge

    def _class_weights(self, classes: list[Hashable], counts: Matrix) -> Matrix | None:
        if self.class_weight is None:
            return None
        factors = class_factors(self.class_weight, classes, counts)
        if not factors.any():
            raise ValueError("class_weight gives every class a weight of zero.")
        return factors

    def _label_value(self, state: DriftState, X: Matrix) -> NDArray[np.float64]:
        """Favour rows on which accounts disagree, rows that fit no class, and then rows near a boundary."""
        tracker = state.tracker
        if state.follower.pool is None:
            votes = np.array([mixture.probabilities(tracker, X, 0.0, [one]).T for one in tracker.hypotheses])
            weights = softmax([one.log_weight for one in tracker.hypotheses])
        else:
            rows, fit = self._in_use(X, tracker.view, state.watch), self._own_estimator(state.classes)
            answers, shares = (
                accounts.votes(state.follower, rows, 0.0, fit),
                accounts.weights_of(state.follower),
            )
            votes, weights = np.array([answers[name] for name in shares]), np.array([*shares.values()])
        doubt = entr(np.tensordot(weights, votes, 1)).sum(axis=1)
        disagreement = doubt - weights @ entr(votes).sum(axis=2)
        strangeness = np.clip(self._novelty(X, 0.0) / 3 - 1, 0, 1)
        # A label on a coin toss cannot show a swap, so the best doubt is that of about nine to one.
        return 10 * disagreement + strangeness + np.minimum(doubt, 0.65 - doubt)

    def _warnings_of(self, record: Record) -> dict[str, str]:
        """Where the tracker never answers alone, its own troubles are no cause for a warning."""
        muted = {"may_swap", "fits_no_class"} if record["doubted"] else set()
        if record["step"]:
            muted.add("rigid")
        return {flag: text for flag, text in super()._warnings_of(record).items() if flag not in muted}

    def _model(self, state: DriftState, rows: models.Rows) -> "pm.Model":
        leader, view = state.tracker.reported[0], state.tracker.view
        x, labels = rows.first_labelled()
        fitted = mixture.first_mixture(view.standardise(x), labels, leader, state.tracker.seed)
        start = replace(
            fitted,
            mean=view.centre + view.scale * fitted.mean,
            covariance=np.outer(view.scale, view.scale) * fitted.covariance,
        )
        tracked = replace(rows, x=rows.x[:, view.columns], features=[rows.features[j] for j in view.columns])
        return models.drifting_gaussians(tracked, start=start, **_assumptions(leader))

    def _pins(self, classes: int) -> mixture.Pins:
        components = None if self.components is None else tuple(np.atleast_1d(self.components).tolist())
        if components is not None and not (
            len(components) in (1, classes)
            and all(isinstance(count, int) and 1 <= count <= mixture.MOST_COMPONENTS for count in components)
        ):
            raise ValueError(
                f"components must be one number from 1 to {mixture.MOST_COMPONENTS}, or one for each of the "
                f"{classes} classes; got {self.components!r}."
            )
        numbers = {name: getattr(self, name) for name in mixture.Pins._fields[2:-1]}
        return mixture.Pins(
            self.covariance,
            components,
            **{name: None if value is None else float(value) for name, value in numbers.items()},
            cautious=None if self.cautious is None else bool(self.cautious),
        )

    def _chosen_columns(self) -> Codes:
        names = self._feature_names().tolist()
        wanted = names if isinstance(self.features, str) else np.asarray(self.features, dtype=object).tolist()
        position = {name: at for at, name in enumerate(names)} | {at: at for at in range(len(names))}
        if not wanted or any(isinstance(name, bool) or name not in position for name in wanted):
            raise ValueError(
                f"features must list names or positions of the {len(names)} columns; got {wanted}."
            )
        if len(wanted) > MAX_TRACKED_FEATURES:
            raise LimitError(
                f"Tracking {len(wanted):,} features is past the limit of {MAX_TRACKED_FEATURES}. "
                "Use features='auto' to track the relevant ones."
            )
        return np.unique([position[name] for name in wanted])


def _relevance(X: Matrix, labels: Codes, seed: int) -> NDArray[np.float64]:
    kernel = driftbayes.models.kernels.named("default", X.shape[1])  # one GP, and not the pool
    return driftbayes.GPClassifier(kernel, inference="laplace", random_state=seed).fit(X, labels).relevance_


def _view(X: Matrix, columns: Codes, pins: mixture.Pins) -> mixture.View:
    scaling = Scaling.of(X[:, columns])
    # A variance that the features share means something only in units that they share.
    shared = pins.covariance == "spherical"
    scale = np.full_like(scaling.scale, scaling.scale.mean()) if shared else scaling.scale
    return mixture.View.of(X, columns, scaling.centre, scale)


def _assumptions(hypothesis: Any) -> dict[str, Any]:
    """Return a hypothesis as arguments of :class:`DriftClassifier` and of the model."""
    return {
        "covariance": models.COVARIANCES[hypothesis.shape.covariance],
        "components": tuple(np.bincount(hypothesis.moments.owner).tolist()),
        "tail_df": hypothesis.shape.tail_df,
        **hypothesis.dynamics._asdict(),
    }


def _absorbed(state: DriftState, report: accounts.Report) -> Absorbed[DriftState]:
    tracker, found, pool = state.tracker, report.tracker, state.follower.pool
    strange = accounts.NOTHING_STRANGE if pool is None else pool.strangeness
    rows, classes = report.probabilities.shape
    tracks = mixture.class_tracks(tracker.reported, classes, *tracker.view[1:3])
    overlap = mixture.overlap(np.ascontiguousarray(report.probabilities.T))
    record = dict(zip(TRACK_DIMS, tracks, strict=True)) | {
        "feature": tracker.view.columns,
        "tracked_features": len(tracker.view.columns),
        "hypotheses": len(tracker.hypotheses),
        "log_evidence": found.log_evidence,
        "overlap": overlap,
        "unexplained": found.unexplained,
        "holding": tracker.trusted is not None,
        "doubted": tracker.doubted,
        "rigid": tracker.rigid,
        "may_swap": overlap > mixture.constants.SWAPPABLE and not tracker.rigid,
        "fits_no_class": tracker.step > 0 and mixture.too_many(found.unexplained, rows),
        "strange": strange.share,
        "unlike": strange.too_many,
        "unlike_columns": strange.columns if strange.too_many else _NO_COLUMNS,
        "disagreement": report.disagreement,
        **_NO_WEIGHTS,
        **{f"weight_{name}": weight for name, weight in report.weights.items()},
    }
    doubt = _DOUBT_OF_DISAGREEMENT * report.disagreement + _DOUBT_OF_STRANGENESS * strange.share
    if pool is not None and tracker.step:
        doubt += _USUAL_DOUBT
    return Absorbed(state, report.probabilities, record, report.unaided, doubt)
