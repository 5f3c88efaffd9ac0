"""Reading the public streams: ``streams/NAME.csv.gz`` and ``streams/batches.json`` in a data folder."""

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
