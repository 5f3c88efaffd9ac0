"""A Gaussian walk under any likelihood, however many its dimensions.

Each step's likelihood is replaced by a Gaussian *site*, fitted where the filter finds the state and shared by
all parameter values. The Kalman filter is exact for the sites. Each filter then draws one path backwards
from that Gaussian posterior, and is weighted by the ratio of the true likelihood to the sites along it. So
the sites only shape a proposal, and one that has seen all the data, where a particle's sees one step.

A filter draws its path again at every step from the same random numbers, so most of its weight cancels.
Steps more than ``REDRAWN_STEPS`` old keep the ratio that they last had, which bounds the cost.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ..graph.program import DataInputs, Program
from ..graph.scalars import Scalar, replace, support
from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import derive_keys, keyed_normals
from ..state_space.equations import Equations
from ..state_space.stage import summed_over_rows
from ..state_space.structure import Unit, curved
from .beliefs import Belief, Rows
from .kalman import Gaussian, GaussianBelief
from .parts import ExactPart
from .record import Keys, Record
from .sites import fit_site

REDRAWN_STEPS = 16
"""At least this many of the latest steps are drawn again, and fewer than twice as many."""


class SiteBelief(GaussianBelief):
    """A site is ``exp(slope @ u - |root @ u|² / 2)``, where ``u`` is the *signals* less a centre."""

    def __init__(self, equations: Equations, unit: Unit) -> None:
        super().__init__(equations, unit)
        self._curved = [
            [[part.value for part in term] for term in curved(unit, k, unit.linear)]
            for k in range(len(unit.rows))
        ]
        self.signals = [
            [
                row
                for row in self.linear[k]
                if step.present[row].support & support(x for t in self._curved[k] for x in t)
            ]
            for k, step in enumerate(equations.steps)
        ]
        self.sites = [self.tape.vector(len(rows) * (len(rows) + 5) // 2) for rows in self.signals]

    def _site(self, stage: int) -> tuple[list[Scalar], list[Scalar], list[list[Scalar]]]:
        """Return the centre, the slope, and the rows of the upper triangular root."""
        size, entries = len(self.signals[stage]), iter(self.sites[stage])
        centre, slope, *root = ([next(entries) for _ in range(n)] for n in (size, size, *range(size, 0, -1)))
        return centre, slope, root

    def finish(self, stage: int, belief: Gaussian) -> Gaussian:
        tape, (centre, slope, root) = self.tape, self._site(stage)
        places = [self.linear[stage].index(row) for row in self.signals[stage]]
        for first, line in enumerate(root):
            belief = belief.observe(
                -tape.dot(line, centre[first:]), dict(zip(places[first:], line, strict=True)), tape.one
            )
        pulled = belief.times(dict(zip(places, slope, strict=True)))
        gained = tape.dot(
            slope, [belief.mean[p] - c + 0.5 * pulled[p] for p, c in zip(places, centre, strict=True)]
        )
        return Gaussian(
            [m + x for m, x in zip(belief.mean, pulled, strict=True)], belief.lower, belief.log_mass + gained
        )

    def log_likelihood(self, stage: int, rows: Rows) -> Scalar:
        """Return the terms that the site stands for."""
        step = self.equations.steps[stage]
        values = {step.present[row]: x for row, x in rows.items()}
        return summed_over_rows(
            [self.tape.sum(replace(term, values)) for term in self._curved[stage]], step.data
        )

    def log_ratio(self, stage: int, rows: Rows) -> Scalar:
        tape, (centre, slope, root) = self.tape, self._site(stage)
        offsets = [rows[row] - c for row, c in zip(self.signals[stage], centre, strict=True)]
        white = [tape.dot(line, offsets[first:]) for first, line in enumerate(root)]
        return self.log_likelihood(stage, rows) - tape.dot(slope, offsets) + 0.5 * tape.dot(white, white)


class LaplacePart(ExactPart):
    """Its state is the present slots, earlier steps' live slots from the latest back, and the log ratio.

    The record's segments begin with the step's sites.
    """

    def __init__(self, beliefs: Sequence[Belief]) -> None:
        super().__init__(beliefs)
        self._sited = [belief for belief in beliefs if isinstance(belief, SiteBelief)]
        self._ratio, self._likelihood = cache(self._ratio_program), cache(self._likelihood_program)

    def data(self, stage: int) -> DataInputs:
        plain = super().data(stage)
        return DataInputs(
            [*(x for belief in self._sited for x in belief.sites[stage]), *plain.fixed], plain.rows
        )

    def site_size(self, step: int) -> int:
        return sum(len(belief.sites[self.stage(step)]) for belief in self._sited)

    def keyed_noise(self, keys: Indices, step: int, size: int) -> Array:
        return keyed_normals(derive_keys(keys, step), size)

    def _ratio_program(self, stage: int, goes_back: bool) -> Program:
        """(live slots before, slots, rows, earlier noise) -> the rows before, and this step's log ratio"""
        inputs, _, earlier = self.back_formulas(stage)
        rows = dict(zip(self.rows[stage].tolist(), inputs["rows"], strict=True))
        ratio = self.equations.tape.sum(belief.log_ratio(stage, rows) for belief in self._sited)
        if not goes_back:
            return Program(self.equations.theta, inputs["rows"], self.data(stage), [ratio])
        given = [*inputs["before"], *inputs["rows"], *inputs["earlier"]]
        return Program(self.equations.theta, given, self.data(stage), [*earlier, ratio])

    def _likelihood_program(self, stage: int, belief: SiteBelief) -> Program:
        present, rows = self.equations.steps[stage].present, [*belief.sampled[stage], *belief.signals[stage]]
        inputs = [*self.equations.theta, *(present[row] for row in rows)]
        return Program([], inputs, super().data(stage), [belief.log_likelihood(stage, {})])

    def with_sites(self, theta: Array, state: Array, weights: Array, step: int, segment: Array) -> Array:
        """Fit this step's sites to the filters' predictions, and put them before its segment."""
        stage, sites, start = self.stage(step), [], np.zeros(1, np.int64)
        few = np.argsort(-weights, kind="stable")[:: max(len(weights) // 32, 1)]
        theta, weights, flat = (
            theta.take(few, axis=1),
            weights[few],
            np.r_[np.zeros(self.site_size(step)), segment],
        )
        predicted = self.program(stage, True)(theta, state[:, :, 0].take(few, axis=1), flat, start, few)
        alive = np.flatnonzero(np.isfinite(predicted).all(axis=0) & (weights > 0))
        if not alive.size:
            return flat
        theta, weights, slots = theta[:, alive], weights[alive] / weights[alive].sum(), predicted[:-1, alive]
        middle = np.argsort(np.argsort(theta, axis=1), axis=1) - (len(alive) - 1) / 2
        central = np.abs(middle).sum(axis=0).argmin()
        for belief, own in zip(self.beliefs, map(np.array, self.by_belief(stage, slots)), strict=True):
            if isinstance(belief, SiteBelief) and belief.signals[stage]:
                known, size = len(belief.sampled[stage]), len(belief.linear[stage])
                places = [belief.linear[stage].index(row) for row in belief.signals[stage]]
                lower = np.zeros((size, size))
                lower[np.tril_indices(size)] = own[known + size :][: size * (size + 1) // 2] @ weights
                means = own[known:][places]
                covariance = (lower + np.tril(lower, -1).T)[np.ix_(places, places)]
                covariance += np.cov(means, aweights=weights, ddof=0)
                given, program = (
                    np.r_[theta[:, central], own[:known, central]],
                    self._likelihood(stage, belief),
                )

                def heights(points: Array, given: Array = given, program: Program = program) -> Array:
                    inputs = np.concatenate([np.repeat(given[:, None], points.shape[1], axis=1), points])
                    return program(inputs, np.ascontiguousarray(inputs), segment)[0]

                centre, slope, root = fit_site(heights, means @ weights, covariance)
                sites += [centre, slope, root[np.triu_indices(len(root))]]
        return np.concatenate([*sites, segment])

    def initial(self, filters: int, particles: int) -> Array:
        return np.zeros((1, filters, 1))

    def advance(
        self, theta: Array, state: Array, record: Record, first: int, last: int, keys: Keys, threads: int
    ) -> tuple[Array, Array]:
        if first == last:
            return state, np.zeros(state.shape[1])
        trail, place, flat = list[Array](), 0, state[:, :, 0]
        while place < len(flat) - 1:
            stage = self.stage(first - 1 - len(trail))
            size = self.live[stage] if trail else self.size(stage)
            trail.insert(0, flat[place : place + size])
            place += size
        total, ratio = -flat[-1], flat[-1]
        for step in range(first, last):
            stage, is_cut = self.stage(step), len(trail) + 1 == 2 * REDRAWN_STEPS
            program = self.program(stage, step == last - 1 or is_cut)
            before = trail[-1] if trail else flat
            moved = program(
                theta, before, record.values, record.starts(step, step + 1), keys.at(step), step, threads
            )
            trail.append(moved[:-1])
            total = total + moved[-1]
            if is_cut or step == last - 1:
                ratios = self._ratios(theta, trail, record, step, keys, threads)
                ratio = ratios[: REDRAWN_STEPS if is_cut else None].sum(axis=0)
                if is_cut:
                    total, trail = total + ratios[REDRAWN_STEPS:].sum(axis=0), trail[REDRAWN_STEPS:]
        earlier = [slots[: self.live[self.stage(last - 2 - age)]] for age, slots in enumerate(trail[-2::-1])]
        return np.concatenate([trail[-1], *earlier, ratio[None]])[:, :, None], total + ratio

    def _ratios(
        self, theta: Array, trail: list[Array], record: Record, last: int, keys: Keys, threads: int
    ) -> Array:
        """Draw each filter's path through the trail, and return its log ratios, the latest first."""
        noise, ratios = self.keyed_noise(keys.at(last), last, self.noise_size(last)), []
        rows = self.draw(last, trail[-1][None], noise[None])[0]
        for age in range(len(trail)):
            step, inputs, goes_back = last - age, rows, age < len(trail) - 1
            if goes_back:
                noise = self.keyed_noise(keys.at(step - 1), step - 1, self.noise_size(step - 1))
                inputs = np.concatenate([trail[-2 - age][: self.live[self.stage(step - 1)]], rows, noise])
            program = self._ratio(self.stage(step), goes_back)
            found = program(theta, inputs, record.values, record.starts(step, step + 1), threads=threads)
            rows = found[:-1]
            ratios.append(found[-1])
        return np.array(ratios)
