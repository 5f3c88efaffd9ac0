"""Reading the public streams in a data folder: those of ``streams/`` and of ``real_streams/``."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def stream_names(folder: Path) -> list[str]:
    return list(json.loads((Path(folder) / "streams" / "batches.json").read_text()))


def read_stream(folder: Path, name: str, resize: float = 1) -> tuple[list[NDArray], list[NDArray]]:
    """Return each batch's features and labels. ``resize`` multiplies the batch size, where that is fixed."""
    streams = Path(folder) / "streams"
    size = json.loads((streams / "batches.json").read_text())[name]
    table = pd.read_csv(streams / f"{name}.csv.gz")
    labels = table.pop("label").to_numpy()
    step = None if isinstance(size, list) else int(size * resize)
    ends = np.cumsum(size)[:-1] if step is None else np.arange(step, len(table), step)
    return np.split(np.ascontiguousarray(table.to_numpy(float)), ends), np.split(labels, ends)


def real_names(folder: Path) -> list[str]:
    return sorted(path.name.split(".")[0] for path in (Path(folder) / "real_streams").glob("*.csv.gz"))


def read_batches(folder: Path, name: str) -> list[tuple[NDArray, NDArray]]:
    """Return the batches of a stream from either folder, with classes numbered from 0."""
    if name in real_names(folder):
        table = pd.read_csv(Path(folder) / "real_streams" / f"{name}.csv.gz")
        steps = [rows for _, rows in table.groupby("step")]
        X, y = [rows.iloc[:, 1:-1].to_numpy(float) for rows in steps], [rows["label"] for rows in steps]
    else:
        X, y = read_stream(folder, name)
    classes = np.unique(np.concatenate(y))
    return [(rows, np.searchsorted(classes, labels)) for rows, labels in zip(X, y, strict=True)]


def arrivals(batches: list[tuple[NDArray, NDArray]], share: float) -> list[NDArray]:
    """Return the rows of each later batch whose labels arrive once it has been scored."""
    rng = np.random.default_rng(0)
    return [np.flatnonzero(rng.random(len(y)) < share) for _, y in batches[1:]]
