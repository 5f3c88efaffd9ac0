"""The Kalman filter and its backward sampler: a belief that holds a Gaussian for a unit's linear rows.

Observations are absorbed one scalar at a time and nothing is inverted, so noise may be singular, and a
missing value is just a term of weight zero. The formulas are dense, and the tape keeps only what is not zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from ..graph.algebra import Affine, affine, summands
from ..graph.operations import RANDOM
from ..graph.scalars import Scalar, ancestry, replace, support
from ..state_space.equations import Equations
from ..state_space.linear import is_gaussian
from ..state_space.stage import guarded
from ..state_space.structure import Unit
from .beliefs import Belief, Rows

_MOST_REFINED = 10
"""Dimensions up to which an update is made safe against any diffuse prior, at three times the cost."""

_DETERMINED = 1e-12
"""An entry whose variance has fallen to this share of what it was is a function of those before it."""


@dataclass(frozen=True)
class Gaussian:
    """Moments, and the log of the mass that observations have left."""

    mean: list[Scalar]
    lower: list[list[Scalar]]  # the covariance's lower triangle
    log_mass: Scalar

    @classmethod
    def of(cls, flat: Sequence[Scalar], size: int) -> Self:
        """Undo :attr:`flat`."""
        starts = [size + i * (i + 1) // 2 for i in range(size + 1)]
        return cls(list(flat[:size]), [list(flat[starts[i] : starts[i + 1]]) for i in range(size)], flat[-1])

    @property
    def flat(self) -> list[Scalar]:
        return [*self.mean, *(entry for line in self.lower for entry in line), self.log_mass]

    def times(self, slopes: dict[int, Scalar]) -> list[Scalar]:
        """Return the covariance times a sparse vector."""
        dot = self.log_mass.tape.dot
        return [
            dot((self.lower[max(i, j)][min(i, j)] for j in slopes), slopes.values())
            for i in range(len(self.mean))
        ]

    def observe(self, offset: Scalar, slopes: dict[int, Scalar], precision: Scalar) -> "Gaussian":
        """Multiply the density by ``exp(-precision * (offset + slopes @ x)**2 / 2)``."""
        tape, pulled = offset.tape, self.times(slopes)
        residual = offset + tape.dot((self.mean[j] for j in slopes), slopes.values())
        spread = 1.0 + precision * tape.dot((pulled[j] for j in slopes), slopes.values()).at_least(0.0)
        gains = [precision / spread * entry for entry in pulled]
        lower = [
            [entry - gains[i] * pulled[j] for j, entry in enumerate(line)]
            for i, line in enumerate(self.lower)
        ]
        if len(slopes) == 1:  # the same without a subtraction, which a diffuse prior would leave no digits of
            (seen,) = slopes
            for other in range(len(lower)):
                i, j = max(seen, other), min(seen, other)
                lower[i][j] = self.lower[i][j] * (1.0 / spread)
        elif (
            len(lower) <= _MOST_REFINED
        ):  # Joseph's form, as a correction of the rounding error along the slopes
            again = Gaussian(self.mean, lower, self.log_mass).times(slopes)
            error = [found - entry / spread for found, entry in zip(again, pulled, strict=True)]
            half = 0.5 * tape.dot((error[j] for j in slopes), slopes.values())
            error = [entry - half * gain for entry, gain in zip(error, gains, strict=True)]
            lower = [
                [x - (gains[i] * error[j] + error[i] * gains[j]) for j, x in enumerate(line)]
                for i, line in enumerate(lower)
            ]
        return Gaussian(
            [mean - gain * residual for mean, gain in zip(self.mean, gains, strict=True)],
            lower,
            self.log_mass - 0.5 * (spread.log() + precision / spread * (residual * residual)),
        )

    def draw(self, given: Sequence[Scalar], noise: Sequence[Scalar]) -> list[Scalar]:
        """Return the entries after the first few, drawn in turn where those are ``given``."""
        tape, mean, lower, values = self.log_mass.tape, list(self.mean), [list(x) for x in self.lower], []
        for j in range(len(mean)):
            is_free = (_DETERMINED * self.lower[j][j]).at_least(1e-290).below(lower[j][j])
            variance = tape.apply("Both", is_free, lower[j][j])
            change = given[j] - mean[j] if j < len(given) else variance.sqrt() * noise[j - len(given)]
            values.append(mean[j] + change)
            precision = tape.apply("Both", is_free, 1.0 / lower[j][j])
            for i in range(j + 1, len(mean)):
                if (slope := lower[i][j] * precision) is not tape.zero:
                    mean[i] += slope * change
                    for k in range(j + 1, i + 1):
                        lower[i][k] -= slope * lower[k][j]
        return values[len(given) :]


class GaussianBelief(Belief):
    """Its slots are the sampled rows, the moments, and the draws that the linear rows' step depended on."""

    def __init__(self, equations: Equations, unit: Unit) -> None:
        steps, stages = equations.steps, range(len(equations.steps))
        linear = [[row for row in unit.rows[k] if steps[k].present[row] in unit.linear] for k in stages]
        super().__init__(equations, unit, linear)
        self.core: list[list[int]] = []
        """The linear rows that the likelihood or the next step reads. They come first in the Gaussian."""
        for stage in stages:
            alike = [k for k in stages if equations.layout(k) == equations.layout(stage)]
            after = equations.layout(stage) + 1
            read = support(
                [
                    *(x for k in alike for term in unit.terms[k] for x in term),
                    *(steps[after].state[r] for r in unit.rows[after]),
                ]
            )
            self.core.append(
                [row for row in linear[stage] if support(steps[k].present[row] for k in alike) & read]
            )
        self.linear = [
            core + [row for row in rows if row not in core]
            for core, rows in zip(self.core, linear, strict=True)
        ]
        self._draws = [
            [
                x
                for x in ancestry(steps[k].state[row] for row in linear[k])
                if x.operation in RANDOM and x not in unit.linear
            ]
            for k in stages
        ]
        self._moments = [self.tape.vector(len(rows) * (len(rows) + 3) // 2) for rows in linear[:-1]]
        self._kept = self.tape.vector(max(map(len, self._draws)))

    def slots(self, stage: int) -> list[Scalar]:
        return [*super().slots(stage), *self._moments[self.equations.layout(stage)], *self._kept]

    def gaussian(self, stage: int, slots: Sequence[Scalar]) -> Gaussian:
        return Gaussian.of([*slots[len(self.sampled[stage]) :], self.tape.zero], len(self.linear[stage]))

    def step(self, stage: int) -> tuple[list[Scalar], Scalar]:
        step, moved = self.equations.steps[stage], self.moved(stage)
        belief = self._predicted(stage, [step.state[row] for row in self.linear[stage]])
        variances = [line[-1] for line in belief.lower[: len(self.core[stage])]]
        fixed, *by_row = self.terms(stage, moved)
        belief = self._absorb(stage, fixed, belief.flat)
        for term, row in zip(by_row, step.data.rows, strict=True):
            if term:
                flat = self.tape.fold(
                    row, belief.flat, partial(lambda t, x: self._absorb(stage, t, x).flat, term)
                )
                belief = Gaussian.of(flat, len(belief.mean))
        belief = self.finish(stage, belief)
        kept = [*self._draws[stage], *[self.tape.zero] * (len(self._kept) - len(self._draws[stage]))]
        checked = [*moved.values(), self.tape.sum([*variances, *belief.mean[: len(variances)]])]
        return [*moved.values(), *belief.flat[:-1], *kept], guarded(belief.log_mass, checked)

    def finish(self, stage: int, belief: Gaussian) -> Gaussian:
        """Account for the terms that are not Gaussian, in a subclass that has any."""
        return belief

    def noise_size(self, stage: int) -> int:
        return len(self.linear[stage])

    def draw(self, stage: int, slots: Sequence[Scalar], noise: Sequence[Scalar]) -> Rows:
        drawn = self.gaussian(stage, slots).draw((), noise)
        return super().draw(stage, slots, ()) | dict(zip(self.linear[stage], drawn, strict=True))

    def draw_back(
        self,
        stage: int,
        slots: Sequence[Scalar],
        rows: Rows,
        noise: Sequence[Scalar],
        earlier_noise: Sequence[Scalar],
    ) -> tuple[Rows, Rows]:
        rows, _ = super().draw_back(stage, slots, rows, noise, earlier_noise)
        earlier = Belief.draw(self, stage - 1, self.slots(stage - 1), ()) if stage else {}
        step, core, before = (
            self.equations.steps[stage],
            self.core[stage],
            self.core[stage - 1] if stage else [],
        )
        rest = self.linear[stage][len(core) :]
        # The data and the future depend on the core alone, so given that, the rest follows the prior's step.
        formulas = [
            *(step.state[r] for r in core),
            *(step.before[r] for r in before),
            *(step.state[r] for r in rest),
        ]
        kept = dict(zip(self._draws[stage], slots[len(slots) - len(self._kept) :], strict=False))
        joint = self._predicted(stage, replace(formulas, kept))
        drawn = joint.draw([rows[row] for row in core], [*earlier_noise[: len(before)], *noise[len(core) :]])
        return rows | dict(zip(rest, drawn[len(before) :], strict=True)), earlier | dict(
            zip(before, drawn, strict=False)
        )

    def read_back(self, stage: int) -> list[Scalar]:
        gaussian, size = self.gaussian(stage, self.slots(stage)), len(self.core[stage])
        return [
            *super().slots(stage),
            *gaussian.mean[:size],
            *(x for line in gaussian.lower[:size] for x in line),
        ]

    def _predicted(self, stage: int, formulas: list[Scalar]) -> Gaussian:
        """Return the joint moments of linear functions of the last state and this step's normal draws."""
        tape, step = self.tape, self.equations.steps[stage]
        past = self.gaussian(stage - 1, self.slots(stage - 1)) if stage else Gaussian([], [], tape.zero)
        places = {
            step.before[row]: place for place, row in enumerate(self.linear[stage - 1] if stage else ())
        }
        forms = affine(formulas, self.unit.linear)
        slopes = [_slopes(form, places) for form in forms]
        shocks = [{x: slope for x, slope in form.slopes.items() if x not in places} for form in forms]
        lower = []
        for i in range(len(forms)):
            pulled = past.times(slopes[i])
            lower.append([
                tape.dot((pulled[k] for k in slopes[j]), slopes[j].values())
                + tape.dot((shocks[i].get(x, tape.zero) for x in shocks[j]), shocks[j].values())
                for j in range(i + 1)
            ])  # fmt: skip
        mean = [
            f.offset + tape.dot((past.mean[k] for k in s), s.values())
            for f, s in zip(forms, slopes, strict=True)
        ]
        return Gaussian(mean, lower, tape.zero)

    def _absorb(self, stage: int, term: list[Scalar], flat: list[Scalar]) -> Gaussian:
        present, bits = self.equations.steps[stage].present, support(self.unit.linear)
        places = {present[row]: place for place, row in enumerate(self.linear[stage])}
        belief, known = Gaussian.of(flat, len(places)), self.tape.zero
        for part in (part for value in term for part in summands(value, bits)):
            if not part.body.support & bits:
                known += part.value
            elif is_gaussian(part, self.unit.linear):
                (form,) = affine(part.body.operands, self.unit.linear)
                # A term that is switched off may hold NaN, which a precision of zero would not cancel.
                gated = partial(self.tape.apply, "Both", part.gate)
                slopes = {j: gated(x) if x.support else x for j, x in _slopes(form, places).items()}
                belief = belief.observe(gated(form.offset), slopes, gated(-2.0 * part.factor))
        return Gaussian(belief.mean, belief.lower, belief.log_mass + known)


def _slopes(form: Affine, places: dict[Scalar, int]) -> dict[int, Scalar]:
    return {places[x]: slope for x, slope in form.slopes.items() if x in places and slope is not x.tape.zero}
