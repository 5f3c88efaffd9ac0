"""The names that annotations give to arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
"""Of floats, unless the annotated name says otherwise."""

type Indices = NDArray[np.int64]
"""Positions in another array, such as ancestors."""
