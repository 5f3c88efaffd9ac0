"""A simulated stream: its rows, and the truth behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from driftbayes.models import Batch


@dataclass(frozen=True)
class SimulatedStream:
    """Batches of rows with their true labels, parameters and class probabilities.

    Attributes
    ----------
    X : list of arrays of shape (rows, features)
        One batch for each time step.
    y : list of arrays of shape (rows,)
        The true labels.
    oracle : list of arrays of shape (rows, classes)
        The probabilities of the Bayes classifier that knows every parameter. Nothing does better on average.
    truth : Dataset
        ``mean`` and ``log_variance`` by (time, class, feature); by component where a class has several.

    Examples
    --------
    >>> stream = db.simulate.rotating(steps=3, random_seed=0)
    >>> stream.truth["mean"].dims
    ('time', 'class', 'feature')
    """

    X: list[NDArray[np.float64]]
    y: list[NDArray[Any]]
    oracle: list[NDArray[np.float64]]
    truth: xr.Dataset

    def batches(self, labelled: int = 1) -> list[Batch]:
        """Return the stream with the labels of its first ``labelled`` steps only.

        Parameters
        ----------
        labelled : int, default 1
            How many steps keep their labels.

        Returns
        -------
        list of Batch
            One for each step.

        Examples
        --------
        >>> [batch.y is None for batch in db.simulate.rotating(steps=3, random_seed=0).batches()]
        [False, True, True]
        """
        gaps = np.diff(self.truth["time"], prepend=-1.0)
        return [
            Batch(X, y if step < labelled else None, float(dt))
            for step, (X, y, dt) in enumerate(zip(self.X, self.y, gaps, strict=True))
        ]

    def oracle_error(self) -> NDArray[np.float64]:
        """Return the share of each step's rows that the oracle gets wrong.

        Returns
        -------
        ndarray of shape (steps,)
            What no classifier beats on average.

        Examples
        --------
        >>> db.simulate.rotating(steps=3, random_seed=0).oracle_error().shape
        (3,)
        """
        classes = self.truth["class"].to_numpy()
        return np.array(
            [np.mean(classes[p.argmax(axis=1)] != y) for p, y in zip(self.oracle, self.y, strict=True)]
        )

    def to_frame(self) -> pd.DataFrame:
        """Return every row, with the columns ``time``, ``x1``, ``x2``, ... and ``label``.

        Returns
        -------
        DataFrame
            In time order, with every label.

        Examples
        --------
        >>> db.simulate.rotating(steps=3, random_seed=0).to_frame().columns.tolist()
        ['time', 'x1', 'x2', 'label']
        """
        rows = np.concatenate(self.X)
        frame = pd.DataFrame(rows, columns=[f"x{index + 1}" for index in range(rows.shape[1])])
        frame.insert(0, "time", np.repeat(self.truth["time"].to_numpy(), [len(X) for X in self.X]))
        return frame.assign(label=np.concatenate(self.y))
