"""Stated limits on the size of a problem, set above real use."""

from typing import Literal

Quantity = Literal["features", "classes", "batch rows", "particles", "particles in the history"]

LIMITS: dict[Quantity, tuple[int, str]] = {
    "features": (100_000, "Check that rows and columns are not swapped, or drop columns first."),
    "classes": (200, "Check that the label is not an identifier or a measurement, or merge rare classes."),
    "batch rows": (1_000_000, "Split the batch into several time steps."),
    "particles": (10_000_000, "Use fewer particles, and average independent replicates."),
    "particles in the history": (200_000_000, "Use a shorter history, or fewer particles."),
}


class LimitError(ValueError):
    """The problem is larger than a stated limit. The message names the cure, and nothing has changed.

    Examples
    --------
    >>> try:
    ...     db.KalmanParticleClassifier(particles=10**7).fit([[0.0], [1.0]], ["a", "b"])
    ... except db.LimitError as error:
    ...     print(str(error).partition(".")[0])
    20,000,000 particles is past the limit of 10,000,000
    """


def check_limit(quantity: Quantity, count: int) -> None:
    """Raise :class:`LimitError`, naming the cure, if ``count`` is past the limit on ``quantity``."""
    limit, cure = LIMITS[quantity]
    if count > limit:
        raise LimitError(f"{count:,} {quantity} is past the limit of {limit:,}. {cure}")
