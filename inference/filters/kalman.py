"""The Kalman filter and its backward sampler: a belief that holds a Gaussian for a unit's linear rows.

Observations are absorbed one scalar at a time and nothing is inverted, so noise may be singular, and a
missing value is just a term of weight zero. The formulas are dense, and the tape keeps only what is not zero.
Under a diffuse prior the covariance is held as its factors, which keep their digits; see :mod:`.factored`.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from ..graph.algebra import Affine, affine, summands
from ..graph.operations import RANDOM
from ..graph.scalars import Scalar, ancestry, replace, support
from ..numerics.gaussian_draws import DETERMINED, draw_in_turn
from ..state_space.equations import Equations
from ..state_space.linear import is_gaussian
from ..state_space.stage import guarded
from ..state_space.structure import Unit
from .beliefs import Belief, Rows
from .factored import FactoredGaussian
from .moments import TriangularMoments

_MOST_REFINED = 10
"""Dimensions up to which an update corrects its own rounding, at three times the cost."""

_DIFFUSE = 1e11
"""A prior's variance over the noise's, past which a covariance matrix would have under five digits left."""

_LEARNED_PRECISION = 1e4  # how precise the data may turn out, where their noise is a parameter

_MOST_WRITTEN_OUT = 48
"""Dimensions up to which a draw is written as scalars, of which it takes a third of their cube."""


class Gaussian(TriangularMoments):
    """Its triangle is that of the covariance."""

    @property
    def slots(self) -> list[Scalar]:
        """What a filter keeps."""
        return self.flat[:-1]

    @classmethod
    def from_slots(cls, slots: Sequence[Scalar], size: int, no_mass: Scalar) -> Self:
        return cls.of([*slots, no_mass], size)

    def moved(
        self, mean: list[Scalar], slopes: list[dict[int, Scalar]], shocks: list[dict[Scalar, Scalar]]
    ) -> "Gaussian":
        """Return the distribution of ``F x + G w``, with ``slopes`` the rows of F and ``shocks`` those of G.

        Its covariance is ``F P F' + G G'``.
        """
        tape, lower = self.log_mass.tape, []
        for i in range(len(mean)):
            pulled = self.times(slopes[i])
            lower.append([
                tape.dot((pulled[k] for k in slopes[j]), slopes[j].values())
                + tape.dot((shocks[i].get(x, tape.zero) for x in shocks[j]), shocks[j].values())
                for j in range(i + 1)
            ])  # fmt: skip
        return Gaussian(mean, lower, tape.zero)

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
            is_free = (DETERMINED * self.lower[j][j]).at_least(1e-290).below(lower[j][j])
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


type Moments = Gaussian | FactoredGaussian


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
        is_factored = len(self.core[-1]) > 1 and not unit.approximated and self._diffuseness() > _DIFFUSE
        self._form: type[Moments] = FactoredGaussian if is_factored else Gaussian
        self._reserve()

    def _diffuseness(self) -> float:
        """Return the largest variance of a draw times the largest precision of a datum, where data are 1.

        It reads the model and never its data, so that a saved filter's slots keep their meaning.
        """
        steps, linear = self.equations.steps, self.unit.linear
        moves = affine(
            [step.state[r] for step, rows in zip(steps, self.core, strict=True) for r in rows], linear
        )
        variances = [x * x for form in moves for draw, x in form.slopes.items() if draw.operation == "Normal"]
        precisions = [
            part.factor * (slope * slope)
            for term in self.unit.terms[-1]
            for value in term
            for part in summands(value, support(linear))
            if is_gaussian(part, linear)
            for slope in affine(part.body.operands, linear)[0].slopes.values()
        ]
        theta = self.equations.theta
        learned = _LEARNED_PRECISION if support(precisions) & support(theta) else 1.0
        return _largest(variances, theta) * 2 * _largest(precisions, theta) * learned

    def _reserve(self) -> None:
        """Claim the scalars of the programs that draw states, which are written only when first needed.

        Drawing ``n`` dimensions takes about ``n³ / 3``, and a step back draws two states together.
        """

        def cost(size: int) -> int:
            if self._on_arrays(size):
                return size**2
            return size**3 // (2 if self._form is FactoredGaussian else 3)

        draws = sum(cost(len(rows)) for rows in self.linear)
        joint = [len(rows) + len(self._moved_on(stage)) for stage, rows in enumerate(self.linear)]
        back = [cost(size) if size > len(core) else 0 for size, core in zip(joint, self.core, strict=True)]
        # Sites step back at every stage, for weights and again for paths. Without them only smoothing does.
        possible = draws + sum(back) * (2 if self.unit.approximated else 1)
        if not self.tape.reserve(possible if self.unit.approximated else draws + back[-1], possible):
            raise NotImplementedError(
                f"a Kalman filter of {len(self.linear[-1])} dimensions has too many operations to write out"
            )

    def _moved_on(self, stage: int) -> list[int]:
        """Return the core rows of the stage before that this stage's core holds no copy of."""
        step = self.equations.steps[stage]
        copies = {step.state[row] for row in self.core[stage]}
        return [row for row in self.core[stage - 1] if step.before[row] not in copies] if stage else []

    def slots(self, stage: int) -> list[Scalar]:
        return [*super().slots(stage), *self._moments[self.equations.layout(stage)], *self._kept]

    def gaussian(self, stage: int, slots: Sequence[Scalar]) -> Moments:
        moments = slots[len(self.sampled[stage]) :]
        return self._form.from_slots(moments, len(self.linear[stage]), self.tape.zero)

    def step(self, stage: int) -> tuple[list[Scalar], Scalar]:
        step, moved = self.equations.steps[stage], self.moved(stage)
        formulas = [step.state[row] for row in self.linear[stage]]
        belief = self._predicted(stage, formulas)
        fixed, *by_row = self.terms(stage, moved)
        belief = self._absorb(stage, fixed, belief.flat)
        for term, row in zip(by_row, step.data.rows, strict=True):
            if term:
                flat = self.tape.fold(
                    row, belief.flat, partial(lambda t, x: self._absorb(stage, t, x).flat, term)
                )
                belief = self._form.of(flat, len(belief.mean))
        belief = self.finish(stage, belief)
        kept = [*self._draws[stage], *[self.tape.zero] * (len(self._kept) - len(self._draws[stage]))]
        forms = affine(formulas[: len(self.core[stage])], self.unit.linear)
        coefficients = dict.fromkeys(x for form in forms for x in (form.offset, *form.slopes.values()))
        checked = [*moved.values(), self.tape.sum(x * x for x in coefficients)]
        return [*moved.values(), *belief.slots, *kept], guarded(belief.log_mass, checked)

    def finish(self, stage: int, belief: Any) -> Moments:
        """Account for the terms that are not Gaussian, in a subclass that has any."""
        return belief

    def noise_size(self, stage: int) -> int:
        return len(self.linear[stage])

    def draw(self, stage: int, slots: Sequence[Scalar], noise: Sequence[Scalar]) -> Rows:
        drawn = self._drawn(self.gaussian(stage, slots), (), noise)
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
        step, core = self.equations.steps[stage], self.core[stage]
        before = self.core[stage - 1] if stage else []
        moved_on = self._moved_on(stage)
        rest = self.linear[stage][len(core) :]
        copies = {step.state[row]: rows[row] for row in core}
        earlier |= {row: copies[step.before[row]] for row in before if row not in moved_on}
        if not moved_on and not rest:
            return rows, earlier
        # The data and the future depend on the core alone, so given that, the rest follows the prior's step.
        formulas = [
            *(step.state[r] for r in core),
            *(step.before[r] for r in moved_on),
            *(step.state[r] for r in rest),
        ]
        kept = dict(zip(self._draws[stage], slots[len(slots) - len(self._kept) :], strict=False))
        joint = self._predicted(stage, replace(formulas, kept))
        own_noise = [earlier_noise[before.index(row)] for row in moved_on]
        drawn = self._drawn(joint, [rows[row] for row in core], [*own_noise, *noise[len(core) :]])
        earlier |= dict(zip(moved_on, drawn, strict=False))
        return rows | dict(zip(rest, drawn[len(moved_on) :], strict=True)), earlier

    def _on_arrays(self, size: int) -> bool:
        """Whether to draw by a call on arrays. Under sites, a path's weight is one program with its draws."""
        return size > _MOST_WRITTEN_OUT and self._form is Gaussian and not self.unit.approximated

    def _drawn(self, moments: Moments, given: Sequence[Scalar], noise: Sequence[Scalar]) -> list[Scalar]:
        if not self._on_arrays(size := len(moments.mean)):
            return moments.draw(given, noise)
        function = partial(draw_in_turn, size, len(given))
        return self.tape.on_arrays(function, [*moments.slots, *given, *noise], len(noise))

    def read_back(self, stage: int) -> list[Scalar]:
        size, moments = len(self.core[stage]), self._moments[self.equations.layout(stage)]
        triangle = moments[len(self.linear[stage]) :]
        return [*super().slots(stage), *moments[:size], *triangle[: size * (size + 1) // 2]]

    def _predicted(self, stage: int, formulas: list[Scalar]) -> Moments:
        """Return the joint moments of linear functions of the last state and this step's normal draws."""
        tape, step = self.tape, self.equations.steps[stage]
        past = self.gaussian(stage - 1, self.slots(stage - 1)) if stage else self._form([], [], tape.zero)
        places = {
            step.before[row]: place for place, row in enumerate(self.linear[stage - 1] if stage else ())
        }
        forms = affine(formulas, self.unit.linear)
        slopes = [_slopes(form, places) for form in forms]
        shocks = [{x: slope for x, slope in form.slopes.items() if x not in places} for form in forms]
        mean = [
            f.offset + tape.dot((past.mean[k] for k in s), s.values())
            for f, s in zip(forms, slopes, strict=True)
        ]
        return past.moved(mean, slopes, shocks)

    def _absorb(self, stage: int, term: list[Scalar], flat: list[Scalar]) -> Moments:
        present, bits = self.equations.steps[stage].present, support(self.unit.linear)
        places = {present[row]: place for place, row in enumerate(self.linear[stage])}
        belief, known = self._form.of(flat, len(places)), self.tape.zero
        for part in (part for value in term for part in summands(value, bits)):
            if not part.body.support & bits:
                known += part.value
            elif is_gaussian(part, self.unit.linear):
                (form,) = affine(part.body.operands, self.unit.linear)
                # A term that is switched off may hold NaN, which a precision of zero would not cancel.
                gated = partial(self.tape.apply, "Both", part.gate)
                slopes = {j: gated(x) if x.support else x for j, x in _slopes(form, places).items()}
                belief = belief.observe(gated(form.offset), slopes, gated(-2.0 * part.factor))
        return dataclasses.replace(belief, log_mass=belief.log_mass + known)


def _slopes(form: Affine, places: dict[Scalar, int]) -> dict[int, Scalar]:
    return {places[x]: slope for x, slope in form.slopes.items() if x in places and slope is not x.tape.zero}


def _largest(scalars: list[Scalar], theta: list[Scalar]) -> float:
    """Return the largest magnitude of those that draw nothing, at a ``theta`` of 0 and other inputs of 1."""
    plain = [x for x in scalars if not any(part.operation in RANDOM for part in ancestry([x]))]
    inputs = [x for x in ancestry(plain) if x.operation == "Input"]
    values = replace(plain, {x: x.tape.zero if x in theta else x.tape.one for x in inputs})
    return max(
        (abs(x.value) for x in values if x.operation == "Constant" and math.isfinite(x.value)), default=0.0
    )
