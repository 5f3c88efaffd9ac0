"""The filter behind ``DriftGPClassifier``: particles over hyperparameters, each with Gaussian latent values.

- ``prior``: the hyperparameters' dynamics and the kernel, read from the PyMC model.
- ``softmax``, ``propagation``: one label's effect on Gaussian logits, and a batch's on the latent values.
- ``belief``: what one particle believes about the latent functions.
- ``inducing``: where those functions are pinned down.
- ``filter``: one whole step, and predictions.
"""

from ...numerics.threads import one_blas_thread
from .filter import Diagnostics, GPSettings, GPState, advance, complete, probabilities, start
from .prior import Prior

__all__ = [
    "Diagnostics",
    "GPSettings",
    "GPState",
    "Prior",
    "advance",
    "complete",
    "one_blas_thread",
    "probabilities",
    "start",
]
