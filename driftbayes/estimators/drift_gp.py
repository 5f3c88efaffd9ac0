"""The Gaussian-process classifier for streams."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from numpy.typing import NDArray
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted

from driftbayes.inference import gp
from driftbayes.limits import LimitError
from driftbayes.locks import exclusive
from driftbayes.models import Rows, drifting_softmax_gp, kernels

from .inputs import Scaling
from .stream import ACCURACY_FELL, Absorbed, Codes, Matrix, StreamClassifier

MAX_COVARIANCE_ENTRIES = 500_000_000
"""The limit on (label_window + 3) x particles x classes x n_inducing², which is 4 GB at worst."""


class DriftGPClassifier(StreamClassifier[gp.online.GPState]):
    """Follows class boundaries of any shape through a stream, from whatever labels arrive.

    The model is :func:`driftbayes.models.drifting_softmax_gp`. Particles carry the drift rates and the
    kernel's hyperparameters, and each integrates out the latent functions. Unlabelled rows move the inducing
    points but not the boundaries, so without labels the classifier only grows less certain:
    :class:`DriftClassifier` is the one that follows unlabelled rows. A missing value is filled in from the
    rest of its row.

    Parameters
    ----------
    kernel : pm.gp.cov object or str, optional
        Any of :mod:`driftbayes.models.kernels`, of PyMC's or of your own, or a name such as ``"matern52"``.
        It sees features standardised by the first batch. By default, squared exponential plus neural network.
    drift : float, optional
        The standard deviation, in logits, of the step that a class's values and its level each take in one
        unit of time. By default both rates are learned, vary in time, and may be zero.
    learn_kernel : bool, default True
        If false, the kernel is used exactly as given.
    n_inducing : int, default 56
        The most inducing points. More draw finer boundaries, at a cost that grows with their square.
    particles : int, default 16
        More estimate the drift rates and the kernel with less noise, at a cost in proportion.
    label_window : int, default 10
        How many steps late ``add_labels`` may be. That many batches and states are kept in memory.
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
        Each recent step's ``expected_accuracy``, that figure's interval and any ``warning``.
    drift_ : float
        The posterior median of the current drift rate, which may be exactly zero.
    relevance_ : ndarray of shape (features,)
        Inverse length scales of the standardised features, as geometric posterior means.
    inducing_points_ : ndarray of shape (inducing points, features)
        In the data's units.

    Examples
    --------
    >>> stream = db.simulate.rotating(random_seed=0)
    >>> clf = db.DriftGPClassifier(random_state=0).fit(stream.X[0], stream.y[0])
    >>> clf.partial_fit(stream.X[1], stream.y[1]).predict_proba(stream.X[2]).shape
    (200, 2)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = StreamClassifier._parameter_constraints | {
        "kernel": [pm.gp.cov.BaseCovariance, str, None],
        "drift": [Interval(Real, 0, np.inf, closed="left"), None],
        "learn_kernel": ["boolean"],
        "n_inducing": [Interval(Integral, 2, None, closed="left")],
        "particles": [Interval(Integral, 1, None, closed="left")],
    }
    _record_dims: ClassVar[Mapping[str, tuple[str, ...]]] = dict.fromkeys(
        ("log_relevance", "log_relevance_sd"), ("feature",)
    )
    _warnings: ClassVar[Mapping[str, str]] = {"accuracy_fell": ACCURACY_FELL}

    def __init__(
        self,
        kernel: pm.gp.cov.BaseCovariance | str | None = None,
        *,
        drift: float | None = None,
        learn_kernel: bool = True,
        n_inducing: int = 56,
        particles: int = 16,
        label_window: int = 10,
        history: int = 1000,
        random_state: Any = None,
    ) -> None:
        self.kernel = kernel
        self.drift = drift
        self.learn_kernel = learn_kernel
        self.n_inducing = n_inducing
        self.particles = particles
        self.label_window = label_window
        self.history = history
        self.random_state = random_state

    @property
    @exclusive
    def drift_(self) -> float:
        """The posterior median of the current drift rate, which may be exactly zero.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftGPClassifier(n_inducing=8, random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.drift_ >= 0
        True
        """
        check_is_fitted(self)
        return float(self._records[-1]["drift"])

    @property
    @exclusive
    def relevance_(self) -> NDArray[np.float64]:
        """Inverse length scales of the standardised features, as geometric posterior means.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftGPClassifier(n_inducing=8, random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.relevance_.shape
        (2,)
        """
        check_is_fitted(self)
        return np.exp(self._records[-1]["log_relevance"])

    @property
    @exclusive
    def inducing_points_(self) -> Matrix:
        """The inducing points, of shape (points, features), in the data's units.

        Examples
        --------
        >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
        >>> clf = db.DriftGPClassifier(n_inducing=8, random_state=0).fit(stream.X[0], stream.y[0])
        >>> clf.inducing_points_.shape
        (8, 2)
        """
        check_is_fitted(self)
        state = self._steps[-1].state
        return state.settings.centre + state.settings.scale * state.points

    def _fit(self, X: Any, y: Any, declared: Any) -> Matrix:
        self.__dict__.pop("_prior", None)  # a new stream takes the parameters as they are now
        return super()._fit(X, y, declared)

    def _start(
        self, X: Matrix, labels: Codes, seed: int, classes: list[Hashable]
    ) -> Absorbed[gp.online.GPState]:
        if not hasattr(self, "_prior"):
            drift = None if self.drift is None else float(self.drift)
            form = kernels.KernelForm.of(self.kernel, X.shape[1])
            self._prior = gp.online.Prior.of(form, drift, bool(self.learn_kernel))
        scaling = Scaling.of(X)
        settings = gp.online.GPSettings(
            int(self.particles), int(self.n_inducing), seed, scaling.centre, scaling.scale
        )
        self._check_size(settings, labels)
        with gp.online.one_blas_thread():
            return self._absorbed(*gp.online.start(self._prior, settings, X, labels), X)

    def _advance(
        self, state: gp.online.GPState, X: Matrix, labels: Codes, dt: float, classes: list[Hashable]
    ) -> Absorbed[gp.online.GPState]:
        self._check_size(state.settings, labels)
        with gp.online.one_blas_thread():
            return self._absorbed(*gp.online.advance(self._prior, state, X, labels, dt), X)

    def _probabilities(self, state: gp.online.GPState, X: Matrix, steps_ahead: float) -> Matrix:
        with gp.online.one_blas_thread():  # the matrices are too small for threads to pay
            return gp.online.probabilities(self._prior, state, X, steps_ahead)

    def _model(self, state: gp.online.GPState, rows: Rows) -> pm.Model:
        return drifting_softmax_gp(
            replace(rows, x=gp.online.complete(state, rows.x)),
            self._prior.form.kernel(),
            drift=self._prior.drift,
            learn_kernel=self._prior.learn_kernel,
            inducing_points=state.points,
            standardize=False,
        )

    def _absorbed(
        self, state: gp.online.GPState, diagnostics: gp.online.Diagnostics, X: Matrix
    ) -> Absorbed[gp.online.GPState]:
        particles = self._prior.decode(state.scores)
        log_relevance = np.log(particles.relevance)
        record = {
            "feature": np.arange(X.shape[1]),
            "log_relevance": log_relevance.mean(axis=0),
            "log_relevance_sd": log_relevance.std(axis=0),
            "drift": np.median(particles.drift),
            "no_drift": np.mean(particles.drift == 0),
            "level_drift": np.median(particles.level_drift),
            **diagnostics._asdict(),
        }
        return Absorbed(state, self._probabilities(state, X, 0.0), record)

    def _check_size(self, settings: gp.online.GPSettings, labels: Codes) -> None:
        classes = int(labels.max(initial=1)) + 1
        entries = (self.label_window + 3) * settings.particles * classes * settings.n_inducing**2
        if entries > MAX_COVARIANCE_ENTRIES:
            raise LimitError(
                f"(label_window + 3) x particles x classes x n_inducing^2 = {entries:,} is past the limit of "
                f"{MAX_COVARIANCE_ENTRIES:,}. Use fewer inducing points or particles, or a shorter window."
            )
