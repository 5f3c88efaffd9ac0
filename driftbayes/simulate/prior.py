"""Streams drawn from the PyMC drift model itself."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy.special import softmax

from .stream import SimulatedStream

if TYPE_CHECKING:
    import pymc as pm


def from_model(model: "pm.Model", *, draws: int = 1, random_seed: Any = None) -> list[SimulatedStream]:
    """Draw whole streams from the prior of a :func:`driftbayes.models.drifting_gaussians` model.

    Each has the model's times and batch sizes, with new parameters, labels and rows. The rows and the oracle
    both come from the model's own graph, whatever its options. With correlated
    features, the truth's ``log_variance`` is the model's: that of a feature given the ones before it.

    Parameters
    ----------
    model : pm.Model
        Made by ``drifting_gaussians``.
    draws : int, default 1
        The number of streams.
    random_seed : int or Generator, optional
        The same seed gives the same stream.

    Returns
    -------
    list of SimulatedStream
        One for each draw.

    Examples
    --------
    >>> batches = db.simulate.rotating(steps=4, rows_per_class=10, random_seed=0).batches()
    >>> model = db.models.drifting_gaussians(batches, mean_drift=0.1)
    >>> (stream,) = db.simulate.from_model(model, random_seed=1)
    >>> stream.X[3].shape
    (20, 2)
    """
    import pymc as pm
    from pytensor.graph import graph_replace

    if not {"x", "mean", "log_variance", "step", "label"} <= set(model.named_vars):
        raise ValueError("from_model takes a model made by drifting_gaussians.")
    classes = np.asarray(model.coords["class"])
    # With every label hidden, a row comes from the whole mixture. Its label is then drawn from the oracle's
    # probabilities, which are the row's densities under each label in turn.
    x, label = model["x"], model["label"]
    value = x.type()
    density = pm.logp(x, value, warn_rvs=False)
    hidden = graph_replace(x, {label: 0 * label - 1})
    outputs = [hidden, model["mean"], model["log_variance"]]
    outputs += [
        graph_replace(density, {label: 0 * label + code, value: hidden}) for code in range(len(classes))
    ]

    rng = np.random.default_rng(random_seed)
    draw = pm.compile([], outputs, random_seed=int(rng.integers(2**32)), mode="FAST_COMPILE")
    ends = np.searchsorted(model["step"].get_value(), np.arange(1, len(model.coords["time"])))
    dims = model.named_vars_to_dims["mean"]
    coords = {dim: list(model.coords[dim]) for dim in (*dims, "class")}
    streams = []
    for _ in range(draws):
        X, mean, log_variance, *log_joint = draw()
        oracle = softmax(np.column_stack(log_joint), axis=1)
        y = classes[rng.multinomial(1, oracle).argmax(axis=1)]
        truth = xr.Dataset({"mean": (dims, mean), "log_variance": (dims, log_variance)}, coords=coords)
        batches = np.split(X, ends), np.split(y, ends), np.split(oracle, ends)
        streams.append(SimulatedStream(*batches, truth.transpose("time", ...)))
    return streams
