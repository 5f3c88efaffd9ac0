"""Put the entries of a Series, a DataFrame or a DataArray in the model's order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

type Labelled = pd.Series | pd.DataFrame | xr.DataArray
type Axis = tuple[str | None, tuple[Any, ...]]
"""A dimension's name and its coordinates, where the model has them."""


def in_order(name: str, value: Labelled, axes: Sequence[Axis]) -> Any:
    """Return an array whose last axes are ``axes``. Any others, such as steps or rows, come first."""
    if isinstance(value, xr.DataArray):
        value = _transposed(value, [dim for dim, _ in axes])
        indexes = [value.indexes.get(dim) for dim in value.dims]
    else:
        indexes = list(value.axes)
    array = value.to_numpy()
    for back, (index, (_, labels)) in enumerate(zip(indexes[::-1], axes[::-1], strict=False), start=1):
        if labels and index is not None and (order := _order(name, index, labels)) is not None:
            array = array.take(order, axis=-back)
    return array


def _transposed(value: xr.DataArray, dims: list[str | None]) -> xr.DataArray:
    """Put the model's dimensions in their places, and the others in the places that are left."""
    if value.ndim < len(dims):
        return value
    places = [*[None] * (value.ndim - len(dims)), *dims]
    others = iter(dim for dim in value.dims if dim not in dims)
    return value.transpose(*(dim if dim in value.dims else next(others) for dim in places))


def _order(name: str, index: pd.Index, labels: tuple[Any, ...]) -> Any:
    """Return where each of the model's labels is in ``index``, or None if that does not name the entries."""
    names = list(index)
    if names == list(labels) or (isinstance(index, pd.RangeIndex) and names == list(range(len(names)))):
        return None
    for form in (lambda label: label, str):  # results give labels of mixed types as text
        places = {form(label): place for place, label in enumerate(names)}
        if len(places) == len(names) == len(labels) and places.keys() == set(map(form, labels)):
            return np.array([places[form(label)] for label in labels])
    is_text = all(isinstance(label, str) for label in (*names, *labels))
    is_numbering = list(labels) == list(range(len(labels)))
    if is_text or (set(names) & set(labels) and not is_numbering):
        raise ValueError(f"{name!r} has the names {names}, where the model has {list(labels)}.")
    return None
