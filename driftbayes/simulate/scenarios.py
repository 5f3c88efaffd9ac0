"""Gaussian classes on prescribed paths: the paper's experiment, and the ways in which trackers are lost."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.special import softmax

from driftbayes.inference import numerics

from .stream import SimulatedStream


def rotating(
    *,
    classes: int = 2,
    steps: int = 100,
    rows_per_class: int = 100,
    phase: float | None = None,
    rotation: float = np.pi,
    random_seed: Any = None,
) -> SimulatedStream:
    """Simulate the experiment of Khan, Bouaynaya and Polikar (eqs. 13 and 14).

    Means circle the origin at radius 3, jittered with variance 0.1. Each class's variance starts at 2 and
    takes steps of variance 0.05, reflected at 0.25 so that it stays positive.

    Parameters
    ----------
    classes : int, default 2
        The number of classes.
    steps : int, default 100
        The number of batches.
    rows_per_class : int, default 100
        In each batch.
    phase : float, optional
        The angle between classes: ``2π / classes`` by default, as in the paper's text. Eq. 13 has ``π /
        classes``.
    rotation : float, default π
        The angle turned from the first step to the last.
    random_seed : int or Generator, optional
        The same seed gives the same stream.

    Returns
    -------
    SimulatedStream
        With two features, and the classes 0, 1, ...

    Examples
    --------
    >>> db.simulate.rotating(steps=3, random_seed=0).X[0].shape
    (200, 2)
    """
    if min(classes, steps, rows_per_class) < 1:
        raise ValueError("classes, steps and rows_per_class must each be at least 1.")
    rng = np.random.default_rng(random_seed)
    phase = 2 * np.pi / classes if phase is None else phase
    angle = np.linspace(0, rotation, steps)[:, None] + phase * np.arange(classes)
    mean = 3 * np.stack([np.cos(angle), np.sin(angle)], axis=-1) + rng.normal(
        0, 0.1**0.5, (steps, classes, 2)
    )
    variance = np.full((steps, classes), 2.0)
    for step in range(1, steps):
        variance[step] = 0.25 + np.abs(variance[step - 1] + rng.normal(0, 0.05**0.5, classes) - 0.25)
    counts = np.full((steps, classes), rows_per_class)
    return _sample(
        mean, variance, counts / counts.sum(axis=1, keepdims=True), counts, np.arange(classes), rng
    )


def _line(u: numerics.Array, start: tuple[float, float], end: tuple[float, float]) -> numerics.Array:
    return np.asarray(start) + u[:, None] * np.subtract(end, start)


def _arc(u: numerics.Array) -> list[numerics.Array]:
    point = 2.2 * np.stack([np.cos(2 * np.pi * u), np.sin(2 * np.pi * u)], axis=-1)
    return [point, -point]


def _pair(x: numerics.Array, y: numerics.Array) -> list[numerics.Array]:
    return [np.stack([x + side, y], axis=-1) for side in (-2.0, 2.0)]


# From the share of the stream that has passed to each component's path, and each one's weight.
_SCENARIOS: dict[str, Callable[[numerics.Array], tuple[list[numerics.Array], list[Any]]]] = {
    "still": lambda u: (_pair(0 * u, 0 * u), [1, 1]),
    "crossing": lambda u: ([_line(u, (-6, -3), (6, 3)), _line(u, (6, -3), (-6, 3))], [1, 1]),
    "splitting": lambda u: (
        [_line(u, (-4, 0), (0, 4.5)), _line(u, (1, 0), (0, 0)), _line(u, (-4, 0), (0, -4.5))],
        [1, 2, 1],
    ),
    "stopping": lambda u: (_arc(np.clip(u, 0, 0.35) + np.clip(u - 0.7, 0, 1)), [1, 1]),
    "jumping": lambda u: (_pair(np.where(u > 0.5, 4.0, 0.0), np.where(u > 0.5, 3.0, 0.0)), [1, 1]),
    "unbalanced": lambda u: (_arc(u / 2), [19, 1]),
    "shifting_shares": lambda u: (_pair(0 * u, 0 * u), [1, np.exp(3 * np.sin(2 * np.pi * u))]),
}
SCENARIOS = tuple(_SCENARIOS)


def scenario(name: str, *, steps: int = 60, rows: int = 300, random_seed: Any = None) -> SimulatedStream:
    """Simulate two classes of unit variance in two features, drifting in a named way.

    Parameters
    ----------
    name : str
        ``"still"``: no drift. ``"crossing"``: the classes pass through each other. ``"splitting"``: one class
        parts and goes round both sides of the other. ``"stopping"``: they circle, stop, and go on.
        ``"jumping"``: both move at once by more than their distance. ``"unbalanced"``: one has 5% of the
        rows. ``"shifting_shares"``: only the class shares change.
    steps : int, default 60
        The number of batches.
    rows : int, default 300
        In each batch.
    random_seed : int or Generator, optional
        The same seed gives the same stream.

    Returns
    -------
    SimulatedStream
        With two features, and the classes 0 and 1.

    Examples
    --------
    >>> db.simulate.scenario("crossing", steps=5, rows=50, random_seed=0).X[4].shape
    (50, 2)
    """
    if name not in _SCENARIOS:
        raise ValueError(f"name must be one of {SCENARIOS}, not {name!r}.")
    if min(steps, rows) < 1:
        raise ValueError("steps and rows must each be at least 1.")
    rng = np.random.default_rng(random_seed)
    paths, weights = _SCENARIOS[name](np.linspace(0, 1, steps))
    share = np.column_stack([np.broadcast_to(weight, steps) for weight in weights]).astype(float)
    share /= share.sum(axis=1, keepdims=True)
    owner = np.arange(len(paths)) % 2
    return _sample(
        np.stack(paths, axis=1), np.ones_like(share), share, rng.multinomial(rows, share), owner, rng
    )


def _sample(
    mean: numerics.Array,
    variance: numerics.Array,
    share: numerics.Array,
    counts: Any,
    owner: NDArray[np.int64],
    rng: np.random.Generator,
) -> SimulatedStream:
    """Draw spherical components; ``mean`` is (time, component, feature), the rest (time, component)."""
    steps, components, features = mean.shape
    classes = np.unique(owner)
    X, y, oracle = [], [], []
    for step in range(steps):
        source = rng.permutation(np.repeat(np.arange(components), counts[step]))
        x = rng.normal(mean[step, source], np.sqrt(variance[step, source, None]))
        distance = ((x[:, None] - mean[step]) ** 2).sum(axis=2) / variance[step]
        log_joint = np.log(share[step]) - (distance + features * np.log(variance[step])) / 2
        X.append(x)
        y.append(owner[source])
        oracle.append(softmax(log_joint, axis=1) @ (owner[:, None] == classes))
    dims = ("time", "class" if components == len(classes) else "component", "feature")
    truth = xr.Dataset(
        {"mean": (dims, mean), "log_variance": (dims, np.log(variance)[..., None] + np.zeros(features))},
        coords={"time": np.arange(steps, dtype=float), "class": classes, "feature": np.arange(features)},
    )
    return SimulatedStream(X, y, oracle, truth)
