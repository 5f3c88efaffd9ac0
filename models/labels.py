"""Labels as users give them, and the integer codes that models use."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

UNLABELLED = -1
"""The *code* of a row with no label. As a user's label, -1 is a class like any other."""


def encode_labels(
    y: Any, n_rows: int, classes: Sequence[Hashable] = ()
) -> tuple[NDArray[np.int64], list[Hashable]]:
    """Turn labels into positions in a list of classes.

    Parameters
    ----------
    y : array-like of shape (n_rows,), or None
        ``None``, NaN, ``pd.NA``, blank text and a mask mean that a row has no label. ``1.0`` and ``1`` are
        one class.
    n_rows : int
        How many labels there must be.
    classes : sequence, default ()
        The classes known so far. They keep their positions, and new ones follow in sorted order.

    Returns
    -------
    codes : ndarray of shape (n_rows,)
        ``UNLABELLED`` where there is no label.
    classes : list
        The known ones, then the new ones.

    Examples
    --------
    >>> codes, classes = db.models.encode_labels(["ok", None, "bad"], 3, classes=["ok"])
    >>> codes.tolist(), classes
    ([0, -1, 1], ['ok', 'bad'])
    """
    known = list(classes)
    if y is None:
        return np.full(n_rows, UNLABELLED), known
    if isinstance(y, np.ma.MaskedArray):
        y = np.where(np.ma.getmaskarray(y), np.array(None), y.data.astype(object))
    # A list goes through objects, or NumPy would turn ["a", nan] into the text "nan".
    values = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    if values.shape != (n_rows,):
        raise ValueError(f"Expected one label for each of {n_rows} rows, but y has shape {values.shape}.")
    try:
        codes, distinct = pd.factorize(values)
    except TypeError as error:
        raise ValueError(f"Labels must be text, numbers or booleans: {error}.") from error
    labels = [_canonical(label) for label in distinct.tolist()]
    new = set(labels) - {None, *known}
    known += sorted(new, key=lambda label: (isinstance(label, str), label))
    position = {None: UNLABELLED} | {label: index for index, label in enumerate(known)}
    # factorize gives missing values the code -1, which picks the entry added at the end.
    return np.array([position[label] for label in labels] + [UNLABELLED])[codes], known


def _canonical(label: Any) -> Hashable:
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, str):
        return label if label.strip() else None
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return label
    kind = "continuous" if isinstance(label, float) else type(label).__name__
    raise ValueError(
        f"Unknown label type: {kind} (found {label!r}). Labels must be text, whole numbers or booleans."
    )
