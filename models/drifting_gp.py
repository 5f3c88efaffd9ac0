"""A softmax Gaussian process whose latent functions follow a random walk in time.

With ``Z`` the inducing points, ``k[t]`` the kernel at step ``t`` and ``K[t] = k[t](Z, Z)``, for class c::

    value[0, c]  ~ Normal(0, amplitude² K[0])
    value[t, c]  ~ damping[t] Normal(value[t-1, c], drift[t]² dt[t] K[t])
    level[0, c]  ~ Normal(0, level_sd²)
    level[t, c]  ~ damping[t] Normal(level[t-1, c], level_drift[t]² dt[t])
    latent[i, c] = level[t, c] + k[t](x[i], Z) K[t]⁻¹ value[t, c]          at row i's step t
    label[i]     ~ Categorical(softmax(latent[i, :]))

The values bend the boundaries, and the levels favour a class everywhere at once. The damping is 1 without
drift, and nearly 1 unless a step is as large as the ``ceiling``, at which it holds the walk's spread::

    damping[t] = (1 + (drift[t]² + level_drift[t]²) dt[t] / ceiling²) ** -1/2

Without it, on classes that separate perfectly, the logits and the drift rate would chase each other upwards.
Each hyperparameter is a function of a standardised ``score`` that wanders and slowly forgets::

    score[t] = a score[t-1] + sqrt(1 - a²) StudentT(tail_df),      a = exp(-dt[t] / memory)

So a stream may rest, creep and jump in turn, and a particle filter has no static parameter on which to
degenerate. A drift rate is ``max(score + 1/2, 0)³ / 2``: exactly zero a third of the time, yet smooth enough
for NUTS.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike, NDArray
from pytensor.graph.replace import vectorize_graph
from scipy.linalg import helmert

from .batches import UNLABELLED, Rows, stack_batches
from .kernels import Hyperprior, KernelForm

_TYPICAL_AMPLITUDE = 3.0  # logits, as in Hyperprior.scaled_to
_LEVEL_SD = 1.0
_CEILING = 20.0  # logits
_NUGGET = 1e-2  # more than rounding needs: it keeps interpolation tame when the length scales change
_MOST_INDUCING = 32  # by default, for the sake of NUTS

# The memory, in units of time, and the tail_df of each kind of score.
_RATE = 20.0, 4.0
_SHAPE = 100.0, 30.0
_CONSTANT = np.inf, 30.0


def drifting_softmax_gp(
    batches: Iterable[Any] | Rows,
    kernel: pm.gp.cov.BaseCovariance | str | None = None,
    *,
    drift: float | None = None,
    learn_kernel: bool = True,
    inducing_points: ArrayLike | None = None,
    standardize: bool = True,
) -> pm.Model:
    """Declare a stream whose class boundaries have any shape, and drift.

    Parameters
    ----------
    batches : iterable
        One for each time step: ``X``, ``(X, y)`` or ``(X, y, dt)``; see :class:`Batch`. Rows with no label
        say nothing about the boundaries, but get a ``probability``.
    kernel : pm.gp.cov object or str, optional
        See :mod:`driftbayes.models.kernels`. By default, squared exponential plus neural network.
    drift : float, optional
        The standard deviation, in logits, of one unit of time's step in each class's values and level. By
        default both rates are unknown, vary in time, and may be zero.
    learn_kernel : bool, default True
        If false, the kernel is used as given.
    inducing_points : array-like of shape (inducing, features), optional
        In the units of the batches. By default, up to 32 rows that lie far apart.
    standardize : bool, default True
        Whether to centre and scale the features by the first batch. The priors expect a spread of about 1.

    Returns
    -------
    pm.Model
        With ``probability`` by (row, class), ``drift`` and ``level_drift`` by time, ``relevance`` by
        (time, feature), and the observed ``label`` by ``labelled_row``, with its data ``x`` and ``step``.

    Examples
    --------
    >>> stream = db.simulate.rotating(steps=4, random_seed=0)
    >>> model = db.models.drifting_softmax_gp(zip(stream.X, stream.y), "matern52")
    """
    rows = stack_batches(batches)
    _check(rows, drift)
    centre, scale, inducing = _place(rows, inducing_points, standardize)
    form = KernelForm.of(kernel, rows.x.shape[1])
    labelled = np.flatnonzero(rows.label != UNLABELLED)
    coords = {
        "time": rows.dt.cumsum(),
        "row": np.arange(len(rows.x)),
        "labelled_row": labelled,
        "class": rows.classes,
        "contrast": np.arange(len(rows.classes) - 1),
        "feature": rows.features,
        "inducing": np.arange(len(inducing)),
        "parameter": list(form.parameters),
    }

    with pm.Model(coords=coords) as model:
        dt = pm.Data("dt", rows.dt, dims="time")
        _declare_hyperparameters(model, form, dt, drift, learn_kernel)
        first, root_dt = pt.eq(dt, 0), pt.sqrt(dt)
        value_sd = pt.switch(first, model["amplitude"], model["drift"] * root_dt)
        level_sd = pt.switch(first, pm.Data("level_sd", _LEVEL_SD), model["level_drift"] * root_dt)

        covariance = _Covariance(model, form, inducing, learn_kernel)

        # Adding one function to every class leaves the softmax as it was, so only contrasts are declared.
        value_step = pm.Normal("value_step", dims=("time", "inducing", "contrast"))
        level_step = pm.Normal("level_step", dims=("time", "contrast"))
        walked = (model["drift"] ** 2 + model["level_drift"] ** 2) * dt
        damping = pm.Deterministic(
            "damping", (1 + walked / pm.Data("ceiling", _CEILING) ** 2) ** -0.5, dims="time"
        )
        contrasts = len(rows.classes) - 1
        value_change = (damping * value_sd)[:, None, None] * (covariance.root @ value_step)
        value = _autoregression(damping[:, None, None], value_change, (len(inducing), contrasts))
        level = _autoregression(damping[:, None], (damping * level_sd)[:, None] * level_step, (contrasts,))
        weights = pt.linalg.cho_solve((covariance.root, True), value, b_ndim=2)

        def latent(x: Any, step: Any) -> Any:
            bent = covariance.to_inducing((x - centre) / scale, step)[:, :, None] * weights[step]
            return (level[step] + bent.sum(axis=1)) @ helmert(len(rows.classes))

        probability = pt.special.softmax(latent(pt.as_tensor(rows.x), rows.step), axis=1)
        pm.Deterministic("probability", probability, dims=("row", "class"))
        x = pm.Data("x", rows.x[labelled], dims=("labelled_row", "feature"))
        step = pm.Data("step", rows.step[labelled], dims="labelled_row")
        pm.Categorical("label", logit_p=latent(x, step), observed=rows.label[labelled], dims="labelled_row")
    return model


def _declare_hyperparameters(
    model: pm.Model, form: KernelForm, dt: Any, drift: float | None, learn_kernel: bool
) -> None:
    """Declare the scores, and each hyperparameter as a function of its own step's scores."""
    features = [f"relevance[{position}]" for position in range(form.n_features)]
    kinds = dict.fromkeys(["drift", "level_drift"] if drift is None else [], _RATE)
    if learn_kernel:
        kinds["amplitude"] = _CONSTANT
        kinds |= dict.fromkeys(["typical_relevance", *features, *form.parameters], _SHAPE)
    score = _scores(model, kinds, dt)
    column = {name: position for position, name in enumerate(kinds)}
    ones = pt.ones(score.shape[:1])

    for name in ("drift", "level_drift"):
        rate = pt.maximum(score[:, column[name]] + 0.5, 0) ** 3 / 2 if drift is None else drift * ones
        pm.Deterministic(name, rate, dims="time")

    median = Hyperprior.scaled_to(form, np.outer([-1.0, 1.0], np.ones(form.n_features)))
    unit = median.amplitude / _TYPICAL_AMPLITUDE
    pm.Data("kernel_unit", unit)  # scales the kernel to a variance of about 1, which puts rates in logits
    if learn_kernel:
        start = column["amplitude"]
        own, others = score[:, start + 2 :][:, : len(features)], score[:, start + 2 + len(features) :]
        amplitude = _TYPICAL_AMPLITUDE * pt.exp(score[:, start])
        relevance = median.relevance / np.sqrt(len(features)) * pt.exp(score[:, start + 1, None] + 0.5 * own)
        parameters = median.parameters * pt.exp(others)
    else:
        amplitude = ones / unit
        relevance = ones[:, None] * np.ones(len(features))
        parameters = ones[:, None] * median.parameters
    pm.Deterministic("amplitude", amplitude, dims="time")
    pm.Deterministic("relevance", relevance, dims=("time", "feature"))
    if form.parameters:
        pm.Deterministic("parameters", parameters, dims=("time", "parameter"))


def _scores(model: pm.Model, kinds: dict[str, tuple[float, float]], dt: Any) -> Any:
    """Declare the autoregressions, non-centred, by (time, hyperparameter)."""
    if not kinds:
        return pt.zeros((dt.shape[0], 0))
    model.add_coord("hyperparameter", list(kinds))
    memories, tails = np.array([*kinds.values()]).T
    memory = pm.Data("memory", memories, dims="hyperparameter")
    tail_df = pm.Data("tail_df", tails, dims="hyperparameter")
    step = pm.StudentT("score_step", nu=tail_df, dims=("time", "hyperparameter"))

    step_scale = pt.switch(pt.eq(dt[:, None], 0), 1.0, pt.sqrt(-pt.expm1(-2 * dt[:, None] / memory)))
    score = _autoregression(pt.exp(-dt[:, None] / memory), step_scale * step, (len(kinds),))
    return pm.Deterministic("score", score, dims=("time", "hyperparameter"))


def _autoregression(kept: Any, added: Any, shape: tuple[int, ...]) -> Any:
    """Return ``path[t] = kept[t] path[t-1] + added[t]``, which starts from zeros of that ``shape``."""
    # pm.sample fixes the dimensions' lengths. A scan has no gradient if one turns out to be 1 only then.
    sequences = [pt.specify_shape(pt.broadcast_arrays(x, added)[0], (None, *shape)) for x in (kept, added)]
    return pytensor.scan(lambda a, b, last: a * last + b, sequences, [pt.zeros(shape)], return_updates=False)


class _Covariance:
    """The kernel at each step. ``root`` is the Cholesky factor of ``K``, by time if the kernel is learned."""

    def __init__(
        self, model: pm.Model, form: KernelForm, inducing: NDArray[np.float64], learned: bool
    ) -> None:
        self._row, self._by_time = pt.tensor(shape=(form.n_features,)), {}
        relevance, parameters = pt.as_tensor(np.ones(form.n_features)), None
        if learned:
            relevance = pt.tensor(shape=(form.n_features,))
            self._by_time[relevance] = pt.specify_shape(model["relevance"], (None, form.n_features))
            if form.parameters:
                parameters = pt.tensor(shape=(None,))
                self._by_time[parameters] = model["parameters"]
        covariance = form.covariance(model["kernel_unit"], relevance, parameters, np.arange(form.n_features))
        K, nugget = covariance(inducing), pm.Data("nugget", _NUGGET)
        root = pt.linalg.cholesky(K + nugget * pt.diagonal(K).mean() * np.eye(len(inducing)))
        self.root = vectorize_graph(root, self._by_time) if learned else root
        self._cross = covariance(inducing, self._row[None])[:, 0]

    def to_inducing(self, x: Any, step: Any) -> Any:
        """Return ``k[step[i]](x[i], Z)`` for each row ``i``."""
        by_row = {unknown: values[step] for unknown, values in self._by_time.items()}
        return vectorize_graph(
            self._cross, by_row | {self._row: pt.specify_shape(x, (None, *self._row.type.shape))}
        )


def _place(
    rows: Rows, inducing_points: ArrayLike | None, standardize: bool
) -> tuple[Any, Any, NDArray[np.float64]]:
    """Return the features' centres and scales, and the inducing points as the kernel sees them."""
    first = rows.x[rows.step == rows.step[0]]
    spread = first.std(axis=0)
    centre, scale = (first.mean(axis=0), np.where(spread > 0, spread, 1.0)) if standardize else (0.0, 1.0)
    X = (rows.x - centre) / scale
    if inducing_points is None:
        chosen, nearest = [0], np.square(X - X[0]).sum(axis=1)
        while len(chosen) < _MOST_INDUCING and nearest.any():
            chosen.append(int(nearest.argmax()))
            nearest = np.minimum(nearest, np.square(X - X[chosen[-1]]).sum(axis=1))
        return centre, scale, X[chosen]
    inducing = np.asarray(inducing_points, dtype=np.float64)
    if inducing.shape[1:] != X.shape[1:] or not inducing.size or not np.isfinite(inducing).all():
        raise ValueError(f"inducing_points must be finite, with shape (points, {X.shape[1]}).")
    return centre, scale, (inducing - centre) / scale


def _check(rows: Rows, drift: float | None) -> None:
    if len(rows.classes) < 2:
        raise ValueError(f"At least two classes are needed, but the labels show {len(rows.classes)}.")
    if np.isnan(rows.x).any():
        raise ValueError(
            "A kernel cannot skip missing values. Fill them in, as DriftGPClassifier.to_pymc does."
        )
    if drift is not None and not 0 <= drift < np.inf:
        raise ValueError(f"drift must be zero, positive, or None to learn it; got {drift!r}.")
