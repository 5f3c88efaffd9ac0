"""The classifier of Khan, Bouaynaya and Polikar, as they published it."""

from collections.abc import Hashable, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sklearn.utils._param_validation import Interval

from driftbayes import models
from driftbayes.inference import kalman_particle
from driftbayes.limits import check_limit

from .history import TRACK_DIMS
from .inputs import Scaling
from .stream import Absorbed, Codes, Matrix, StreamClassifier

if TYPE_CHECKING:
    import pymc as pm

_COLLAPSED = 1.5  # an effective sample size below this is one particle
_LEAST_MEMORY = 60.0  # pairs


class KalmanParticleClassifier(StreamClassifier[kalman_particle.Tracks]):
    """One axis-aligned Gaussian per class: a Kalman filter for each mean, particles for each variance.

    This is Algorithm 3 of Khan, Bouaynaya and Polikar, which learns from its own hard labels.
    :class:`DriftClassifier` is more accurate and assumes less.

    Parameters
    ----------
    mean_walk : float, default 0.1
        ``Q`` of eq. 3: the variance of a mean's step in one unit of time.
    variance_walk : float, optional
        The variance of ``u`` in eq. 9: of a log-variance's step between pairs of rows. The paper's is 1. By
        default it is set so that the filter remembers two batches the size of the first, and at least 60
        pairs.
    relative : bool, default True
        Measure ``Q``, the first ``P = 1`` and the first particles against each class's first sample variance,
        so that results do not depend on units. With False they are in the data's units, as in the paper.
    particles : int, default 1000
        For each class and feature.
    initial_variance : float, default 10.0
        The variance of the first particles, which are log-variances.
    resample_threshold : float, default 0.8
        Resample when the effective sample size falls below this share of the particles.
    label_window : int, default 10
        How many steps late ``add_labels`` may be. That many batches are kept in memory.
    history : int, default 1000
        How many steps ``to_datatree`` and ``health_`` reach back.
    random_state : int or Generator, optional
        The same seed gives the same results.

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
        One row for each recent step, with the ``lowest_ess`` of its variance filters and any ``warning``.

    Examples
    --------
    >>> stream = db.simulate.rotating(random_seed=0)
    >>> clf = db.KalmanParticleClassifier(random_state=0).fit(stream.X[0], stream.y[0])
    >>> clf.update(stream.X[1]).shape
    (200, 2)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = StreamClassifier._parameter_constraints | {
        "mean_walk": [Interval(Real, 0, np.inf, closed="neither")],
        "variance_walk": [Interval(Real, 0, np.inf, closed="neither"), None],
        "relative": ["boolean"],
        "particles": [Interval(Integral, 2, None, closed="left")],
        "initial_variance": [Interval(Real, 0, np.inf, closed="neither")],
        "resample_threshold": [Interval(Real, 0, 1, closed="both")],
    }
    _record_dims = TRACK_DIMS
    _warnings: ClassVar[Mapping[str, str]] = {
        "collapsed": "A variance filter collapsed onto one particle, so a wild value or a sudden change "
        "may have thrown a track. Remove wild rows, raise variance_walk, or use DriftClassifier."
    }

    def __init__(
        self,
        *,
        mean_walk: float = 0.1,
        variance_walk: float | None = None,
        relative: bool = True,
        particles: int = 1000,
        initial_variance: float = 10.0,
        resample_threshold: float = 0.8,
        label_window: int = 10,
        history: int = 1000,
        random_state: Any = None,
    ) -> None:
        self.mean_walk = mean_walk
        self.variance_walk = variance_walk
        self.relative = relative
        self.particles = particles
        self.initial_variance = initial_variance
        self.resample_threshold = resample_threshold
        self.label_window = label_window
        self.history = history
        self.random_state = random_state

    def _start(
        self, X: Matrix, labels: Codes, seed: int, classes: list[Hashable]
    ) -> Absorbed[kalman_particle.Tracks]:
        self._check_particles(labels, X)
        # A walk of variance q remembers 1 / sqrt(q) pairs. With less than two batches, hard labels run away:
        # the wider class takes the other's tail, and so grows wider.
        memory = max(len(X) / (labels.max() + 1), _LEAST_MEMORY)
        settings = kalman_particle.KalmanSettings(
            float(self.mean_walk),
            float(self.variance_walk or memory**-2),
            bool(self.relative),
            int(self.particles),
            float(self.initial_variance),
            float(self.resample_threshold),
        )
        scaling = Scaling.of(X)
        state, ess = kalman_particle.start(settings, scaling.centre, scaling.scale, X, labels, seed)
        return _absorbed(state, X, ess)

    def _advance(
        self, state: kalman_particle.Tracks, X: Matrix, labels: Codes, dt: float, classes: list[Hashable]
    ) -> Absorbed[kalman_particle.Tracks]:
        self._check_particles(labels, X)
        state, ess = kalman_particle.advance(state, X, labels, dt)
        return _absorbed(state, X, ess)

    def _probabilities(self, state: kalman_particle.Tracks, X: Matrix, steps_ahead: float) -> Matrix:
        # A random walk's forecast is its latest estimate, which the paper plugs in at any horizon.
        return kalman_particle.probabilities(state, X)

    def _model(self, state: kalman_particle.Tracks, rows: models.Rows) -> "pm.Model":
        pairs_per_step = len(rows.x) / (2 * len(rows.dt) * len(rows.classes))
        return models.drifting_gaussians(
            rows,
            mean_drift=float(np.sqrt(state.walk_variance.sum() / state.variance.sum()))
            if not state.settings.relative
            else state.settings.mean_walk**0.5,
            variance_drift=(state.settings.variance_walk * pairs_per_step) ** 0.5,
        )

    def _check_particles(self, labels: Codes, X: Matrix) -> None:
        check_limit("particles", self.particles * int(labels.max(initial=0) + 1) * X.shape[1])


def _absorbed(state: kalman_particle.Tracks, X: Matrix, ess: float) -> Absorbed[kalman_particle.Tracks]:
    record = {
        "feature": np.arange(X.shape[1]),
        "mean": state.centre + state.scale * state.mean,
        "mean_sd": state.scale * np.sqrt(state.mean_variance),
        "log_variance": np.log(state.variance) + 2 * np.log(state.scale),
        "log_variance_sd": kalman_particle.log_variance_sd(state),
        "lowest_ess": ess,
        "collapsed": ess < _COLLAPSED,
    }
    return Absorbed(state, kalman_particle.probabilities(state, X), record)
