"""What the two forms of a Kalman filter's Gaussian share: how their numbers are laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..graph.scalars import Scalar


@dataclass(frozen=True)
class TriangularMoments:
    """A mean, a triangle that gives the covariance, and the log of the mass that observations have left."""

    mean: list[Scalar]
    lower: list[list[Scalar]]  # by rows
    log_mass: Scalar

    @classmethod
    def of(cls, flat: Sequence[Scalar], size: int) -> Self:
        """Undo :attr:`flat`."""
        starts = [size + i * (i + 1) // 2 for i in range(size + 1)]
        return cls(list(flat[:size]), [list(flat[starts[i] : starts[i + 1]]) for i in range(size)], flat[-1])

    @property
    def flat(self) -> list[Scalar]:
        return [*self.mean, *(entry for line in self.lower for entry in line), self.log_mass]

    @property
    def variances(self) -> list[Scalar]:
        """The triangle's diagonal."""
        return [line[-1] for line in self.lower]
