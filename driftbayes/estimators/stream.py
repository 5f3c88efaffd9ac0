"""The interface that the streaming classifiers share.

A subclass supplies pure functions of an immutable state: start, advance and probabilities. This module
supplies the rest: input checks, labels that are partial, late or new, history and checkpoints. Late labels
are exact for any subclass, because the steps since they belong are simply run again.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import entr
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted

from driftbayes.checkpoint import Checkpointable
from driftbayes.limits import check_limit
from driftbayes.locks import exclusive
from driftbayes.models import UNLABELLED, Rows, stack_batches

from .accuracy import Audit
from .columns import NOTES, listed, warn
from .gauges import Gauges
from .history import (
    Record,
    draw_posterior,
    stack_records,
    summarise_probabilities,
)
from .inputs import (
    all_or_nothing,
    check_features,
    check_labels,
    check_training_labels,
    class_array,
    encoding_of,
    resolve_seed,
)

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

Matrix = NDArray[np.float64]
Codes = NDArray[np.int64]

ACCURACY_FELL = (
    "Expected accuracy has fallen. Label a few of the rows that query names, to check and to recover."
)
_COMMON_WARNINGS = {
    "frozen": "The same value is repeated row after row in {columns}. Check the instrument: until then the "
    "answers may be sure and wrong."
}
_FROZEN_DOUBT = 0.25  # the standard deviation that a frozen column adds to the accuracy
_NONE = np.empty(0)
_NO_NOTES = np.empty(0, dtype=np.uint8)
_CHECKED_ROWS = 128  # labelled ones, at most, that are forecast just to see whether the answer was right
_COUNTER_ROWS = 10  # rises that no measurement makes in a row by chance
_COUNTER_STEP = 2  # at which a column that was constant in the first batch has risen twice


class DriftWarning(UserWarning):
    """The classifier has reason to doubt its own answers. ``health_`` has the record.

    Examples
    --------
    >>> issubclass(db.DriftWarning, UserWarning)  # so ``warnings`` can silence it, or make it an error
    True
    """


@dataclass(frozen=True)
class KeptBatch[State]:
    """A batch, and the filter after absorbing it."""

    index: int
    time: float
    dt: float
    X: Matrix
    labels: Codes  # positions in classes_
    state: State
    slots: Codes  # the state's classes, which are in order of first label, as positions in classes_
    audit: Audit
    gauges: Gauges
    counts: Matrix  # (the state's classes,) the labels so far


class Absorbed[State](NamedTuple):
    """What a subclass makes of a batch."""

    state: State
    probabilities: Matrix  # (rows, the state's classes), as ``_probabilities(state, X, 0)`` would give them
    record: Record  # with the same entries at every step
    unaided: Matrix | None = (
        None  # the probabilities had the batch come with no labels; by default, its forecast
    )
    doubt: float = 0.0  # about the accuracy of those answers, as a standard deviation
    held_out: tuple[Matrix, NDArray[np.bool]] | None = None  # of a first batch; see ``Audit.anchored``


class StreamClassifier[State](Checkpointable, ClassifierMixin, BaseEstimator):
    """Base of the classifiers that follow a stream, one batch per time step.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The first batch's classes in sorted order, then later ones in the order of their arrival.
    step_ : int
        The number of the latest batch. The one given to ``fit`` is step 0.
    health_ : DataFrame
        One row of diagnostics for each recent step, with any ``warning`` in plain words.
    """

    label_window: int
    history: int
    random_state: Any
    classes_: NDArray[Any]
    _classes: list[Hashable]
    _records: tuple[Record, ...]

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "label_window": [Interval(Integral, 0, None, closed="left")],
        "history": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state", np.random.Generator],
    }
    _record_dims: ClassVar[Mapping[str, tuple[str, ...]]]  # the dimensions of the records' arrays
    _warnings: ClassVar[Mapping[str, str]] = {}
    """The records' flags, and what each tells the user. ``{columns}`` is the entry ``<flag>_columns``."""
    _learns_categories: ClassVar[bool] = False  # if so, ``X`` has the encoding's late columns too

    def _start(self, X: Matrix, labels: Codes, seed: int, classes: list[Hashable]) -> Absorbed[State]:
        """Return the first state. Codes are positions in ``classes``, which all occur, or ``UNLABELLED``."""
        raise NotImplementedError

    def _advance(
        self, state: State, X: Matrix, labels: Codes, dt: float, classes: list[Hashable]
    ) -> Absorbed[State]:
        """Absorb a batch, perhaps empty. Codes past the state's classes are new ones, again with no gap."""
        raise NotImplementedError

    def _probabilities(self, state: State, X: Matrix, steps_ahead: float) -> Matrix:
        """Return probabilities of shape (rows, the state's classes)."""
        raise NotImplementedError

    def _model(self, state: State, rows: Rows) -> "pm.Model":
        """Return the model that is being filtered. ``rows.classes`` are in the state's order."""
        raise NotImplementedError

    def _class_weights(self, classes: list[Hashable], counts: Matrix) -> Matrix | None:
        """Return factors for the probabilities of ``classes``, which have had ``counts`` labels."""
        return None

    def _hedge(self, state: State) -> float:
        """Return the share of each answer that is spread evenly over the classes, and so is not weighted."""
        return 0.0

    def _label_value(self, state: State, X: Matrix) -> NDArray[np.float64]:
        """Return how much each row's label would teach."""
        return entr(self._probabilities(state, X, 0.0)).sum(axis=1)

    @exclusive
    def fit(self, X: Any, y: Any) -> Self:
        """Start a stream from its first batch.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            NaN marks a missing value.
        y : array-like of shape (rows,)
            Labels of at least two classes. ``None``, NaN, ``pd.NA`` and blank text mark unlabelled rows.

        Returns
        -------
        self

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.classes_.tolist()
        [0, 1]
        """
        with all_or_nothing(self), self._noting():
            self._fit(X, y, None)
        return self

    @exclusive
    def partial_fit(self, X: Any, y: Any = None, dt: float = 1, *, classes: Any = None) -> Self:
        """Absorb the batch of the next time step. On an unfitted classifier this is ``fit``.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            With no rows, time passes and uncertainty grows.
        y : array-like of shape (rows,), optional
            Absent, partial or complete. A label not seen before starts a new class.
        dt : float, default 1
            Time since the last batch, in units of the usual gap.
        classes : array-like, optional
            Classes to list in ``classes_`` ahead of time. They have probability 0 until a row has their
            label.

        Returns
        -------
        self

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.partial_fit(stream.X[1]).step_
        1
        """
        self._partial_fit(X, y, dt, classes)
        return self

    @exclusive
    def update(self, X: Any, y: Any = None, dt: float = 1) -> Matrix:
        """Absorb a batch as ``partial_fit`` does, and classify it.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            With no rows, time passes and uncertainty grows.
        y : array-like of shape (rows,), optional
            Absent, partial or complete. A label not seen before starts a new class.
        dt : float, default 1
            Time since the last batch, in units of the usual gap.

        Returns
        -------
        ndarray of shape (rows, classes)
            The probabilities *after* the update, in the order of ``classes_``.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.update(stream.X[1]).shape
        (200, 2)
        """
        return self._by_class(self._partial_fit(X, y, dt, None))

    @exclusive
    def predict_proba(self, X: Any, steps_ahead: float = 1) -> Matrix:
        """Return class probabilities. Nothing changes.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            With the columns that ``fit`` was given.
        steps_ahead : float, default 1
            1 is for rows of the next time step, and 0 for rows of the latest one.

        Returns
        -------
        ndarray of shape (rows, classes)
            In the order of ``classes_``.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.predict_proba(stream.X[1]).shape
        (200, 2)
        """
        X, steps_ahead = self._checked(X), self._checked_horizon(steps_ahead)
        return self._by_class(self._probabilities(self._steps[-1].state, X, steps_ahead))

    @exclusive
    def predict(self, X: Any, steps_ahead: float = 1) -> NDArray[Any]:
        """Return the most probable class of each row. Nothing changes.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            With the columns that ``fit`` was given.
        steps_ahead : float, default 1
            1 is for rows of the next time step, and 0 for rows of the latest one.

        Returns
        -------
        ndarray of shape (rows,)
            Labels, as they were given.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.predict(stream.X[1]).shape
        (200,)
        """
        best = self.predict_proba(X, steps_ahead).argmax(axis=1)
        return self.classes_[best]

    @exclusive
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, steps_ahead: float = 1) -> float:
        """Return the accuracy on the rows that have labels. Nothing changes.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            With the columns that ``fit`` was given.
        y : array-like of shape (rows,)
            The true labels.
        sample_weight : array-like of shape (rows,), optional
            By default, rows count equally.
        steps_ahead : float, default 1
            1 is for rows of the next time step, and 0 for rows of the latest one.

        Returns
        -------
        float

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.score(stream.X[1], stream.y[1]) > 0.9
        True
        """
        best = self.predict_proba(X, steps_ahead).argmax(axis=1)
        codes = check_labels(y, len(best), self._classes)[0]
        weights = (codes != UNLABELLED) * np.asarray(1.0 if sample_weight is None else sample_weight)
        if not weights.any():
            raise ValueError("There are no labelled rows to score.")
        return float(np.average(best == codes, weights=weights))

    @exclusive
    def add_labels(self, y: Any, *, step: int | None = None, rows: Any = None) -> Self:
        """Use labels that arrive late. The classifier ends as if they had come with their batch.

        Parameters
        ----------
        y : array-like
            One label, or a missing value, for each row of the batch or for each of ``rows``.
        step : int, optional
            The batch's number, at most ``label_window`` steps before ``step_``. By default, the latest.
        rows : array-like of int, optional
            Positions in the batch, such as those that ``query`` returned.

        Returns
        -------
        self

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> rows = clf.partial_fit(stream.X[1]).query(stream.X[1], 5)
        >>> clf.add_labels(stream.y[1][rows], rows=rows).health_["labelled"].tolist()
        [200, 5]
        """
        check_is_fitted(self)
        step = self.step_ if step is None else step
        earliest = max(self.step_ - self.label_window, self._steps[0].index + (self._steps[0].index > 0))
        if not isinstance(step, Integral) or not earliest <= step <= self.step_:
            raise ValueError(
                f"Labels can be added to steps {earliest} to {self.step_}, not to step {step!r}. "
                f"For labels more than {self.label_window} steps late, start with a larger label_window."
            )
        position = int(step) - self._steps[0].index
        kept, (target, *later) = self._steps[:position], self._steps[position:]
        where = _checked_rows(rows, len(target.X))
        codes, classes = _check_later_labels(y, len(where), self._classes)
        labels = target.labels.copy()
        labels[where[codes != UNLABELLED]] = codes[codes != UNLABELLED]

        with all_or_nothing(self):
            previous, redone = kept[-1] if kept else None, []
            notes = {record["step"]: record["notes"] for record in self._records[-len(later) - 1 :]}
            for batch in (replace(target, labels=labels), *later):
                previous, record, _ = self._absorb(previous, batch.X, batch.labels, batch.dt, classes)
                redone.append((previous, record | {"notes": notes.get(batch.index, _NO_NOTES)}))
            self._commit(redone, classes, kept, self._records[: -len(redone)])
        return self

    @exclusive
    def query(self, X: Any, n: int = 10) -> NDArray[np.int64]:
        """Name the rows of the latest batch that are most worth labelling.

        The predicted classes take turns, so that a few labels check every track.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The whole of the latest batch. Its rows that have labels already are passed over.
        n : int, default 10
            How many rows to name.

        Returns
        -------
        ndarray of shape (n,)
            Positions in ``X``, best first.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.partial_fit(stream.X[1]).query(stream.X[1], 4).shape
        (4,)
        """
        X = self._checked(X)
        if not isinstance(n, Integral) or n < 0:
            raise ValueError(f"n must be a whole number of rows, not {n!r}.")
        latest, state = self._steps[-1], self._steps[-1].state
        order = np.argsort(-self._label_value(state, X), kind="stable")
        if np.array_equal(X, latest.X, equal_nan=True):
            order = order[latest.labels[order] == UNLABELLED]
        predicted = pd.Series(self._probabilities(state, X, 0.0).argmax(axis=1)[order])
        turn = predicted.groupby(predicted).cumcount().to_numpy()
        return order[np.argsort(turn, kind="stable")[:n]]

    @exclusive
    def to_datatree(self, draws: int = 200) -> "xr.DataTree":
        """Return the last ``history`` steps for ArviZ, each as it was known at its own time.

        Parameters
        ----------
        draws : int, default 200
            For each entry of the ``posterior`` group.

        Returns
        -------
        xarray.DataTree
            ``filtered`` has estimates and their ``_sd`` by ``time``; ``posterior`` has ``draws`` independent
            draws from those marginals; ``health`` is ``health_``, whose recalls are in ``filtered``.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.to_datatree()["filtered"]["mean"].dims
        ('time', 'class', 'feature')
        """
        import xarray as xr

        health = self.health_.filter(regex="^(?!recall_)").reset_index().set_index("time").to_xarray()
        dims = {"share": ("class",), "recall": ("class",), **self._record_dims}
        filtered = stack_records(self._records, dims, self._coords())
        posterior = draw_posterior(filtered, draws, np.random.default_rng(self._seed))
        return xr.DataTree.from_dict({"posterior": posterior, "filtered": filtered, "health": health})

    @exclusive
    def to_pymc(self, batches: Iterable[Any]) -> "pm.Model":
        """Return the PyMC model that is being filtered, for NUTS or a ``ParticleFilter``.

        Parameters
        ----------
        batches : iterable
            Each is ``X``, ``(X, y)`` or ``(X, y, dt)``. The first is the one that was given to ``fit``.

        Returns
        -------
        pymc.Model

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> isinstance(clf.to_pymc(stream.batches()), pm.Model)
        True
        """
        check_is_fitted(self)
        latest = self._steps[-1]
        classes = [self._classes[slot] for slot in latest.slots]
        width = encoding_of(self).width
        stream = [batch if isinstance(batch, tuple) else (batch,) for batch in batches]
        rows = stack_batches([(self._checked(X)[:, :width], *rest) for X, *rest in stream], classes)
        if unknown := rows.classes[len(classes) :]:
            raise ValueError(f"The batches have classes that this classifier has not seen: {unknown}.")
        return self._model(latest.state, replace(rows, features=self._feature_names().tolist()))

    @property
    @exclusive
    def step_(self) -> int:
        """The number of the latest batch. The one given to ``fit`` is step 0.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.step_
        0
        """
        check_is_fitted(self)
        return self._steps[-1].index

    @property
    @exclusive
    def health_(self) -> pd.DataFrame:
        """A DataFrame of diagnostics, one row for each recent step, with any ``warning`` in plain words.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.partial_fit(stream.X[1]).health_["warning"].tolist()
        ['', '']
        """
        check_is_fitted(self)
        numbers = [name for name, value in self._records[-1].items() if np.ndim(value) == 0]
        table = pd.DataFrame(list(self._records), columns=numbers).set_index("step")
        recall = np.full((len(table), len(self._classes)), np.nan)
        for row, record in zip(recall, self._records, strict=True):
            row[record["class"]] = record["recall"]
        table = table.join(pd.DataFrame(recall, table.index, [f"recall_{label}" for label in self._classes]))
        table["input_warning"] = [record["notes"].tobytes().decode() for record in self._records]
        table["warning"] = [" ".join(self._warnings_of(record).values()) for record in self._records]
        return table

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_steps")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _coords(self) -> dict[str, Any]:
        """Return the labels of the records' dimensions."""
        return {"class": self.classes_, "feature": self._feature_names()}

    def _feature_names(self) -> NDArray[Any]:
        return encoding_of(self).matrix_names

    def _checked(self, X: Any, learn: bool = False) -> Matrix:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return check_features(self, X, learn=learn)

    @staticmethod
    def _checked_horizon(steps_ahead: float) -> float:
        if not isinstance(steps_ahead, Real) or not 0 <= steps_ahead < np.inf:
            raise ValueError(f"steps_ahead must be zero or a positive number, not {steps_ahead!r}.")
        return float(steps_ahead)

    def _fit(self, X: Any, y: Any, declared: Any) -> Matrix:
        self._validate_params()
        X = check_features(self, X, first=True, learn=self._learns_categories)
        check_limit("batch rows", len(X))
        labels, classes = check_training_labels(y, len(X))
        if declared is not None:
            everything = check_labels([*classes, *declared], len(classes) + len(declared))
            labels, classes = np.append(everything[0], UNLABELLED)[labels], everything[1]
        self._seed = resolve_seed(self.random_state)
        step, record, probabilities = self._absorb(None, X.copy(), labels, 0.0, classes)
        self._commit([(step, record)], classes, (), ())
        self._name_counters()
        return probabilities

    def _partial_fit(self, X: Any, y: Any, dt: float, declared: Any) -> Matrix:
        if not isinstance(dt, Real) or not 0 < dt < np.inf:
            raise ValueError(f"dt, the time since the last batch, must be a positive number, not {dt!r}.")
        with all_or_nothing(self), self._noting():
            if not self.__sklearn_is_fitted__():
                return self._fit(X, y, declared)
            X = self._checked(X, self._learns_categories).copy()
            check_limit("batch rows", len(X))
            known = (
                self._classes if declared is None else check_labels(declared, len(declared), self._classes)[1]
            )
            labels, classes = _check_later_labels(y, len(X), known)
            step, record, probabilities = self._absorb(self._steps[-1], X, labels, float(dt), classes)
            self._commit([(step, record)], classes, self._steps, self._records)
            if step.index == _COUNTER_STEP:
                self._name_counters()
        return probabilities

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Keep the block's input warnings with the step that it absorbs, as UTF-8 with one on each line."""
        notes: list[str] = []
        token = NOTES.set(notes)
        try:
            yield
        finally:
            NOTES.reset(token)
        if notes:
            text = np.frombuffer("\n".join(notes).encode(errors="replace"), dtype=np.uint8)
            self._records = (*self._records[:-1], self._records[-1] | {"notes": text})

    def _absorb(
        self, previous: KeptBatch[State] | None, X: Matrix, labels: Codes, dt: float, classes: list[Hashable]
    ) -> tuple[KeptBatch[State], Record, Matrix]:
        slots = np.empty(0, dtype=np.int64) if previous is None else previous.slots
        counts = _NONE if previous is None else previous.counts
        labelled = int(np.count_nonzero(labels != UNLABELLED))
        codes = labels
        if labelled:
            slots = np.concatenate([slots, np.setdiff1d(labels, [UNLABELLED, *slots])])
            slot_of = np.full(slots.max() + 2, UNLABELLED)  # the last entry serves UNLABELLED itself
            slot_of[slots] = np.arange(len(slots))
            codes = slot_of[labels]
            counts = np.pad(counts, (0, len(slots) - len(counts)))
            counts += np.bincount(codes[codes != UNLABELLED], minlength=len(slots))
        names, measured = [classes[slot] for slot in slots], X[:, : encoding_of(self).width]
        if previous is None:
            found = self._start(X, codes, self._seed, names)
            gauges, frozen = Gauges.of(measured), np.empty(0, dtype=np.int64)
        else:
            found = self._advance(previous.state, X, codes, dt, names)
            gauges, frozen = previous.gauges.after(measured)
        index, time = (0, 0.0) if previous is None else (previous.index + 1, previous.time + dt)
        record: Record = {"step": index, "time": time, "rows": len(X), "labelled": labelled, "class": slots}
        record |= summarise_probabilities(found.probabilities)

        # Labels judge the answers that were given without them, and those of the first state.
        confidence, claimed, right, static = float(record["confidence"]), _NONE, _NONE > 0, np.nan
        weights = (
            self._class_weights(names, counts) if previous is None else self._weights_at(previous, classes)
        )
        unaided = found.probabilities if found.unaided is None else found.unaided
        if len(X) and (weights is not None or unaided is not found.probabilities):
            confidence = float(_decide(unaided, weights)[1].mean())
        recall = np.full(len(slots), np.nan)
        if labelled and previous is not None:
            known = np.flatnonzero(codes != UNLABELLED)
            if found.unaided is None:
                known = known[np.linspace(0, labelled - 1, min(labelled, _CHECKED_ROWS)).astype(int)]
                given = self._probabilities(previous.state, X[known], dt)
            else:
                given = unaided[known]
            chosen, claimed = _decide(given, weights)
            right = chosen == codes[known]
            unchecked = _decide(unaided[codes == UNLABELLED], weights)[1]
            confidence = (labelled * claimed.mean() + unchecked.sum()) / len(X)
            totals = np.bincount(codes[known], minlength=len(slots))
            np.divide(np.bincount(codes[known], right, len(slots)), totals, out=recall, where=totals > 0)
            first = self._probabilities(self._static.state, X[known], 0.0)
            unmoved = _decide(first - self._hedge(self._static.state) / first.shape[1], weights)[0]
            static = np.mean(self._static.slots[unmoved] == labels[known])

        audit, least_doubt = Audit(confidence, confidence), 0.0
        if previous is not None:
            audit = previous.audit
        elif found.held_out is not None and len(found.held_out[0]):
            audit = Audit.anchored(*found.held_out)
            if weights is None:
                confidence = float(found.held_out[0].mean())
            else:
                audit = audit._replace(
                    first=min(audit.first, confidence), recent=min(audit.first, confidence)
                )
        if len(frozen):  # rows that are all alike are no ground for more confidence
            confidence, least_doubt = min(confidence, audit.recent), _FROZEN_DOUBT
        audit, entries = audit.after(confidence, len(X), claimed, right, found.doubt, least_doubt)
        step = KeptBatch(index, time, dt, X, labels, found.state, slots, audit, gauges, counts)
        if previous is None:
            self._static: KeptBatch[State] = replace(step, X=X[:0].copy(), labels=labels[:0].copy())
        record |= entries | {"static_accuracy": static, "recall": recall, "notes": _NO_NOTES}
        record |= {"frozen": len(frozen) > 0, "frozen_columns": frozen}
        return step, record | found.record, found.probabilities

    def _commit(
        self,
        new: list[tuple[KeptBatch[State], Record]],
        classes: list[Hashable],
        steps: tuple[KeptBatch[State], ...],
        records: tuple[Record, ...],
    ) -> None:
        """Append ``new`` to ``steps`` and ``records``, make them current, and warn of what has just begun."""
        before = getattr(self, "_records", ())[-1:] if new[-1][0].index else ()
        new_steps, new_records = zip(*new, strict=True)
        # One step more than the window is kept: running a step again starts from the state before it.
        self._steps: tuple[KeptBatch[State], ...] = (steps + new_steps)[-self.label_window - 2 :]
        self._records = (records + new_records)[-self.history :]
        if not before or classes != self._classes:
            self._classes, self.classes_ = classes, class_array(classes)
        latest = self._records[-1]
        for flag, text in self._warnings_of(latest).items():
            if not any(flag in self._warnings_of(record) for record in before):
                _warn(f"Step {latest['step']}: {text}")

    def _warnings_of(self, record: Record) -> dict[str, str]:
        """Return the text of each flag that is raised."""
        found = {}
        for flag, text in {**self._warnings, **_COMMON_WARNINGS}.items():
            if record[flag]:
                found[flag] = text.format(columns=self._named(record.get(f"{flag}_columns", ())))
        return found

    def _every_warning(self) -> list[tuple[int, str]]:
        """Return each recent step's warnings, of input and of health, with its number."""
        return [
            (int(record["step"]), text)
            for record in self._records
            for text in (
                *record["notes"].tobytes().decode().splitlines(),
                *self._warnings_of(record).values(),
            )
        ]

    def _named(self, columns: Iterable[int]) -> str:
        """Return the user's names for columns of the matrix, in words."""
        encoding = encoding_of(self)
        sources = [*encoding.sources, *encoding.categories]
        names = encoding.column_names[list(dict.fromkeys(sources[at] for at in columns))].tolist()
        return f"column {listed(names)}" if len(names) == 1 else f"columns {listed(names)}"

    def _name_counters(self) -> None:
        """Point out a column that only counts up, within the first batch or else from batch to batch."""
        batches = [step.X[:, : encoding_of(self).width] for step in self._steps]
        if len(batches) > 1:
            if not all(map(len, batches)):
                return
            spans = np.array([[X.min(axis=0), X.max(axis=0)] for X in batches])
            rising = (spans[0, 0] == spans[0, 1]) & (spans[1:, 0] > spans[:-1, 1]).all(axis=0)
            rising &= min(map(len, batches)) >= _COUNTER_ROWS
        else:
            steps = np.diff(batches[0], axis=0)
            rising = (steps >= 0).all(axis=0) & ((steps > 0).sum(axis=0) >= _COUNTER_ROWS)
        for name in self._feature_names()[rising][:3].tolist():
            warn(
                f"Column {name!r} only counts up, like a date or a row number, and will be read as drift. "
                "Drop it, unless it is a measurement by which the rows were sorted."
            )

    def _weights_at(self, step: KeptBatch[State], classes: list[Hashable]) -> Matrix | None:
        return self._class_weights([classes[slot] for slot in step.slots], step.counts)

    def _by_class(self, probabilities: Matrix) -> Matrix:
        """Apply any class weights, and put the state's columns in the order of ``classes_``."""
        latest = self._steps[-1]
        weights = self._weights_at(latest, self._classes)
        if weights is not None:
            hedge = self._hedge(latest.state)
            odds = np.maximum(probabilities - hedge / len(weights), 1e-300) * weights
            probabilities = (1 - hedge) * odds / odds.sum(axis=1, keepdims=True) + hedge / len(weights)
        if latest.slots.tolist() == list(range(len(self._classes))):
            return probabilities
        ordered = np.zeros((len(probabilities), len(self._classes)))
        ordered[:, latest.slots] = probabilities
        return ordered


def _decide(probabilities: Matrix, weights: Matrix | None) -> tuple[Codes, Matrix]:
    """Return each row's answer under the class ``weights``, and the probability that it is right."""
    if weights is None:
        return probabilities.argmax(axis=1), probabilities.max(axis=1)
    shared = probabilities[:, : len(weights)]
    chosen = (shared * weights[: shared.shape[1]]).argmax(axis=1)
    return chosen, probabilities[np.arange(len(chosen)), chosen]


def _check_later_labels(y: Any, n_rows: int, known: list[Hashable]) -> tuple[Codes, list[Hashable]]:
    codes, classes = check_labels(y, n_rows, known)
    for label in classes[len(known) :]:
        if label == -1 or str(label).strip().casefold() in {str(old).strip().casefold() for old in known}:
            text = f"{label!r} starts a new class beside {known}. For a row with no label, use None or NaN."
            NOTES.get([]).append(text)
            _warn(text)
    return codes, classes


def _warn(message: str) -> None:
    warn(message, DriftWarning)


def _checked_rows(rows: Any, n_rows: int) -> NDArray[np.int64]:
    where = np.arange(n_rows) if rows is None else np.asarray(rows)
    if where.ndim != 1 or (
        where.size and (where.dtype.kind not in "iu" or where.min() < 0 or where.max() >= n_rows)
    ):
        raise ValueError(f"rows must list positions in the batch, from 0 to {n_rows - 1}.")
    return where.astype(np.int64)
