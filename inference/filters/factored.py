"""A Gaussian whose covariance is held as ``L D L'``, with ``L`` unit lower triangular and ``D`` diagonal.

A covariance matrix loses a digit for each power of ten between its largest and smallest eigenvalues, so a
diffuse prior leaves none. These updates never subtract one variance from another. They are Bierman's for an
observation, and Gentleman's rotations without square roots for a step.
"""

from collections.abc import Sequence
from typing import Self

from ..graph.scalars import Scalar
from ..numerics.gaussian_draws import DETERMINED
from .moments import TriangularMoments

_ROUNDING = 1e-26
"""A share of an entry's variance that is only the rounding of its factors, squared."""


class FactoredGaussian(TriangularMoments):
    """Its triangle is ``L``, with ``D`` in place of the ones."""

    @property
    def slots(self) -> list[Scalar]:
        """What a filter keeps. ``D`` is negated, which tells it from a covariance in a saved filter."""
        return [*self.mean, *(x for line in self.lower for x in (*line[:-1], -line[-1]))]

    @classmethod
    def from_slots(cls, slots: Sequence[Scalar], size: int, no_mass: Scalar) -> Self:
        """Undo :attr:`slots`, or factor the covariance that an earlier version saved in their place."""
        held, tape = cls.of([*slots, no_mass], size), no_mass.tape
        factors = [list(line) for line in held.lower]
        for j, stored in enumerate(held.variances):
            is_factored = stored.below(0.0)
            scaled = [factors[j][k] * factors[k][k] for k in range(j)]
            column = [factors[i][j] - tape.dot(factors[i][:j], scaled) for i in range(j, size)]
            is_free = (DETERMINED * stored).at_least(0.0).below(column[0])
            factors[j][j] = is_factored.choose(-stored, tape.apply("Both", is_free, column[0]))
            precision = tape.apply("Both", is_free, 1.0 / is_free.choose(column[0], 1.0))
            for i in range(j + 1, size):
                factors[i][j] = is_factored.choose(factors[i][j], column[i - j] * precision)
        return cls(held.mean, factors, no_mass)

    def moved(
        self, mean: list[Scalar], slopes: list[dict[int, Scalar]], shocks: list[dict[Scalar, Scalar]]
    ) -> "FactoredGaussian":
        """Return the distribution of ``F x + G w``, with ``slopes`` the rows of F and ``shocks`` those of G.

        Its covariance is a sum of terms ``weight v v'``, one for each column ``v`` of ``F L`` and of ``G``.
        """
        tape = self.log_mass.tape
        terms = [
            (weight, [self._through(row, j) for row in slopes]) for j, weight in enumerate(self.variances)
        ]
        for shock in dict.fromkeys(x for row in shocks for x in row):
            terms.append((tape.one, [row.get(shock, tape.zero) for row in shocks]))
        floors = [
            _ROUNDING * tape.sum(weight * (column[i] * column[i]) for weight, column in terms)
            for i in range(len(mean))
        ]
        factors = [[tape.zero] * (i + 1) for i in range(len(mean))]
        for weight, column in terms:
            _add_rank_one(factors, weight, column, floors)
        return FactoredGaussian(mean, factors, tape.zero)

    def _through(self, slopes: dict[int, Scalar], j: int) -> Scalar:
        """Return a sparse row times column ``j`` of ``L``."""
        terms = [x if i == j else x * self.lower[i][j] for i, x in slopes.items() if i >= j]
        return self.log_mass.tape.sum(terms)

    def observe(self, offset: Scalar, slopes: dict[int, Scalar], precision: Scalar) -> "FactoredGaussian":
        """Multiply the density by ``exp(-precision * (offset + slopes @ x)**2 / 2)``."""
        tape, size = offset.tape, len(self.mean)
        factors = [list(line) for line in self.lower]
        pulled = [tape.zero] * size  # grows to the covariance times the slopes
        spread = tape.one  # grows to the residual's variance, over the noise's
        for j in reversed(range(size)):
            if (seen := self._through(slopes, j)) is tape.zero:
                continue
            pulled[j] = factors[j][j] * seen
            turn = precision * seen / spread
            for i in range(j + 1, size):
                factors[i][j] -= turn * pulled[i]
                pulled[i] += self.lower[i][j] * pulled[j]
            wider = spread + precision * seen * pulled[j]
            factors[j][j] *= spread / wider
            spread = wider
        residual = offset + tape.dot((self.mean[j] for j in slopes), slopes.values())
        gain = precision / spread * residual
        return FactoredGaussian(
            [mean + -gain * entry for mean, entry in zip(self.mean, pulled, strict=True)],
            factors,
            self.log_mass - 0.5 * (spread.log() + gain * residual),
        )

    def draw(self, given: Sequence[Scalar], noise: Sequence[Scalar]) -> list[Scalar]:
        """Return the entries after the first few, drawn in turn where those are ``given``."""
        values, innovations = [], list[Scalar]()
        for j, (*slopes, variance) in enumerate(self.lower):
            expected = self.mean[j] + self.log_mass.tape.dot(slopes, innovations)
            if j < len(given):
                innovations.append(given[j] - expected)
            else:
                innovations.append(variance.sqrt() * noise[j - len(given)])
                values.append(expected + innovations[-1])
        return values


def _add_rank_one(
    factors: list[list[Scalar]], weight: Scalar, column: list[Scalar], floors: list[Scalar]
) -> None:
    """Add ``weight v v'`` to the covariance, rotating ``v`` into the factors one entry at a time."""
    tape = weight.tape
    for j in range(len(column)):
        if column[j] is tape.zero:
            continue
        old = factors[j][j]
        if old is tape.zero and column[j] is tape.one:  # as for what does not move: the column is copied
            factors[j][j] = weight
            for i in range(j + 1, len(column)):
                factors[i][j] = column[i]
            return
        pivot = tape.apply("Both", floors[j].below(weight * (column[j] * column[j])), column[j])
        factors[j][j] = old + weight * (pivot * pivot)
        is_empty = factors[j][j].matches(0.0)
        divisor = factors[j][j] + is_empty
        kept = (old + is_empty) / divisor
        added = weight * pivot / divisor
        for i in range(j + 1, len(column)):
            factors[i][j], column[i] = (
                kept * factors[i][j] + added * column[i],
                column[i] - pivot * factors[i][j],
            )
        weight *= kept
