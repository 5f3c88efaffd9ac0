"""Coordinates that netCDF and Zarr can hold."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.types import infer_dtype


def as_dates(labels: pd.Index) -> pd.DatetimeIndex | None:
    """Return labels that are dates, times or periods as times, and None for any others."""
    kind = infer_dtype(labels)
    if kind == "period":
        return pd.PeriodIndex(labels).to_timestamp()
    if not kind.startswith("date"):
        return None
    return (
        labels
        if isinstance(labels, pd.DatetimeIndex)
        else pd.to_datetime(labels, utc=hasattr(labels[0], "tzinfo") and labels[0].tzinfo is not None)
    )


def coordinate(dim: str, labels: Any) -> Any:
    """Zoned times become UTC, with their zone in ``attrs``. Labels of mixed or unusual types become text."""
    labels = labels if isinstance(labels, pd.Index) else pd.Index(list(labels), tupleize_cols=False)
    if (dates := as_dates(labels)) is not None:
        zone = {} if dates.tz is None else {"timezone": str(dates.tz)}
        # Nanoseconds never equal a model's own dates, so PyMC would take the coordinate to have changed.
        unit: Any = "ns" if dates.nanosecond.any() else "us"
        return xr.Variable(dim, (dates.tz_convert(None) if zone else dates).as_unit(unit).to_numpy(), zone)
    if infer_dtype(labels) in (
        "integer",
        "floating",
        "mixed-integer-float",
        "boolean",
        "timedelta64",
        "timedelta",
    ):
        return xr.Variable(dim, pd.Index(list(labels)).to_numpy())
    return xr.Variable(dim, np.array([str(label) for label in labels], dtype=object))


def storable(tree: xr.DataTree) -> xr.DataTree:
    """Return a result with every coordinate as :func:`coordinate` gives it."""

    def relabelled(dataset: xr.Dataset) -> xr.Dataset:
        odd = {
            dim: index
            for dim, index in dataset.indexes.items()
            if index.dtype.kind == "O" or hasattr(index.dtype, "tz")
        }
        return dataset.assign_coords({dim: coordinate(str(dim), index) for dim, index in odd.items()})

    return xr.DataTree.from_dict({node.path: relabelled(node.to_dataset()) for node in tree.subtree})
