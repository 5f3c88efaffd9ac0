"""A Gaussian walk under any likelihood, however many its dimensions.

Each step's likelihood is replaced by a Gaussian *site*, fitted where the filter finds the state and shared by
all parameter values. The Kalman filter is exact for the sites. Each filter then draws one path backwards
from that Gaussian posterior, and is weighted by the ratio of the true likelihood to the sites along it. So
the sites only shape a proposal, and one that has seen all the data, where a particle's sees one step.

A filter draws its path again at every step from the same random numbers, so most of its weight cancels.
Once new data no longer move the path's older half, that keeps the ratio which it last had, to bound the cost.
Until then its sites are fitted again from time to time, since the first fit knew little.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..graph.program import ONE_STEP, DataInputs, Program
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
from .sites import fit_site, site_over

SHORTEST_TRAIL, LONGEST_TRAIL = 32, 256
"""Steps that are drawn again. Whether the older half has settled is asked at each doubling between these."""

_TRAIL_VALUES = 2**25
_SETTLED, _UNSETTLED = 0.1, 0.5  # how far the trail's last quarter still moves its older half's log ratio
_PILOTS = 32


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

    def curved_terms(self, stage: int, rows: Rows) -> list[Scalar]:
        """Return what the site stands for: the terms that have no rows, and then one row of each set."""
        values = {self.equations.steps[stage].present[row]: x for row, x in rows.items()}
        return [self.tape.sum(replace(term, values)) for term in self._curved[stage]]

    def log_likelihood(self, stage: int, rows: Rows) -> Scalar:
        return summed_over_rows(self.curved_terms(stage, rows), self.equations.steps[stage].data)

    def log_site(self, stage: int, rows: Rows) -> Scalar:
        tape, (centre, slope, root) = self.tape, self._site(stage)
        offsets = [rows[row] - c for row, c in zip(self.signals[stage], centre, strict=True)]
        white = [tape.dot(line, offsets[first:]) for first, line in enumerate(root)]
        return tape.dot(slope, offsets) - 0.5 * tape.dot(white, white)

    def log_ratio(self, stage: int, rows: Rows) -> Scalar:
        return self.log_likelihood(stage, rows) - self.log_site(stage, rows)


class LaplacePart(ExactPart):
    """Its state is the present slots, earlier steps' live slots from the latest back, and the log ratio.

    The record's segments begin with how many old steps are then dropped from the trail, and the step's sites.
    """

    def __init__(self, beliefs: Sequence[Belief]) -> None:
        super().__init__(beliefs)
        self._dropped = self.equations.tape.input()
        self._sited = [belief for belief in beliefs if isinstance(belief, SiteBelief)]
        self._ratio, self._likelihood = cache(self._ratio_program), cache(self._likelihood_program)

    def data(self, stage: int) -> DataInputs:
        plain, sites = super().data(stage), [x for belief in self._sited for x in belief.sites[stage]]
        return DataInputs([self._dropped, *sites, *plain.fixed], plain.rows)

    def site_size(self, step: int) -> int:
        return 1 + sum(len(belief.sites[self.stage(step)]) for belief in self._sited)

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

    def with_sites(
        self, theta: Array, state: Array, weights: Array, record: Record, keys: Keys, segment: Array
    ) -> tuple[Array, str]:
        """Fit the next step's sites to the filters' predictions, and put them before its segment.

        Also say why they are not to be trusted, if they are not.
        """
        step, stage, filters = record.last, self.stage(record.last), len(weights)
        few = np.argsort(-weights, kind="stable")[:: max(filters // _PILOTS, 1)]
        theta, weights, state = theta.take(few, axis=1), weights[few], state.take(few, axis=1)
        flat = np.r_[np.zeros(self.site_size(step)), segment]
        predicted = self.program(stage, True)(theta, state[:, :, 0], flat, ONE_STEP, few)
        alive = np.flatnonzero(np.isfinite(predicted).all(axis=0) & (weights > 0))
        if not alive.size:
            return flat, ""
        trail = self._unpacked(state.take(alive, axis=1), step)
        theta, weights, slots = (
            theta.take(alive, axis=1),
            weights[alive] / weights[alive].sum(),
            predicted[:-1, alive],
        )
        dropped, trouble = self._to_drop(theta, trail, record, keys.take(few[alive]), filters)
        sites, central = [], _central(theta)
        for belief, own in zip(self.beliefs, map(np.array, self.by_belief(stage, slots)), strict=True):
            if isinstance(belief, SiteBelief) and belief.signals[stage]:
                known, size = len(belief.sampled[stage]), len(belief.linear[stage])
                places = [belief.linear[stage].index(row) for row in belief.signals[stage]]
                lower = np.zeros((size, size))
                lower[np.tril_indices(size)] = own[known + size :][: size * (size + 1) // 2] @ weights
                means = own[known:][places]
                covariance = (lower + np.tril(lower, -1).T)[np.ix_(places, places)] + np.cov(
                    means, aweights=weights, ddof=0
                )
                heights = self._heights(
                    stage, belief, np.r_[theta[:, central], own[:known, central]], segment
                )
                site, has_other_modes = fit_site(heights, means @ weights, covariance)
                sites.append(site)
                if has_other_modes:
                    trouble = (
                        "the likelihood has more than one mode where the state may be, and the "
                        "proposal follows one, "
                        "so the others are lost. Use proposal='bootstrap', which samples the whole state."
                    )
        return np.concatenate([[dropped], *sites, segment]), trouble

    def _heights(
        self, stage: int, belief: SiteBelief, given: Array, segment: Array
    ) -> Callable[[Array], Array]:
        def heights(points: Array) -> Array:
            inputs = np.ascontiguousarray(
                np.concatenate([np.repeat(given[:, None], points.shape[1], axis=1), points])
            )
            return self._likelihood(stage, belief)(inputs, inputs, segment)[0]

        return heights

    def _to_drop(
        self, theta: Array, trail: list[Array], record: Record, keys: Keys, filters: int
    ) -> tuple[int, str]:
        length = len(trail)
        is_full = length >= LONGEST_TRAIL or sum(map(len, trail)) * filters > _TRAIL_VALUES
        if length < 4 or not (is_full or (length >= SHORTEST_TRAIL and length.bit_count() == 1)):
            return 0, ""
        then, now = (
            self._ratios(theta, trail[: length - back], record, record.last - 1 - back, keys, 1)[
                -(length // 2) :
            ].sum(axis=0)
            for back in (length // 4, 0)
        )
        with np.errstate(invalid="ignore"):
            change = float(np.median(np.abs(now - then)))
        trouble = (
            f"new data still move the state of {length // 2} steps ago, further back than its path "
            "can be drawn again, "
            "so the posterior is approximate. Try fewer particles or narrower priors, or "
            "sample_particle_mcmc."
        )
        return length // 2 * (is_full or change < _SETTLED), trouble * (is_full and not change < _UNSETTLED)

    def refitted(self, theta: Array, path: Sequence[Array], record: Record) -> Record:
        """Return the record with the last steps' sites fitted to ``path``: draws of the model's states."""
        first, central = record.last - len(path), _central(theta)
        segments = [record.segment(step) for step in range(record.first, record.last)]
        for step, states in enumerate(path, start=first):
            stage, old = self.stage(step), record.segment(step)
            plain, sites = (
                old[self.site_size(step) :],
                np.split(old[1:], np.cumsum([len(b.sites[stage]) for b in self._sited])),
            )
            for place, belief in enumerate(self._sited):
                if belief.signals[stage]:
                    heights = self._heights(
                        stage, belief, np.r_[theta[:, central], states[belief.sampled[stage], central]], plain
                    )
                    site = site_over(heights, states[belief.signals[stage]])
                    sites[place] = sites[place] if site is None else site
            segments[step - record.first] = np.concatenate([old[:1], *sites])
        return Record.of(record.first, segments)

    def trail_length(self, state: Array, steps: int) -> int:
        return len(self._unpacked(state, steps))

    def ratio_spread(self, state: Array) -> float:
        """Return the SD of the filters' log ratios along their trails, which good sites keep small."""
        return float(np.std(state[-1]))

    def _unpacked(self, state: Array, steps: int) -> list[Array]:
        """Return the slots of each step in the trail, the oldest first."""
        trail, place = list[Array](), 0
        while place < len(state) - 1:
            stage = self.stage(steps - 1 - len(trail))
            size = self.live[stage] if trail else self.size(stage)
            trail.append(state[place : place + size, :, 0])
            place += size
        return trail[::-1]

    def initial(self, filters: int, particles: int) -> Array:
        return np.zeros((1, filters, 1))

    @np.errstate(invalid="ignore")  # an impossible path has no ratio to cancel
    def advance(
        self, theta: Array, state: Array, record: Record, first: int, last: int, keys: Keys, threads: int
    ) -> tuple[Array, Array]:
        if first == last:
            return state, np.zeros(state.shape[1])
        trail, flat = self._unpacked(state, first), state[:, :, 0]
        total, ratio = -flat[-1], flat[-1]
        for step in range(first, last):
            stage, dropped = self.stage(step), min(int(record.segment(step)[0]), len(trail))
            program = self.program(stage, step == last - 1)
            before = trail[-1] if trail else flat
            moved = program(
                theta, before, record.values, record.starts(step, step + 1), keys.at(step), step, threads
            )
            trail.append(moved[:-1])
            total = total + moved[-1]
            if dropped or step == last - 1:
                ratios, trail = self._ratios(theta, trail, record, step, keys, threads), trail[dropped:]
                ratio, total = ratios[: len(trail)].sum(axis=0), total + ratios[len(trail) :].sum(axis=0)
        earlier = [slots[: self.live[self.stage(last - 2 - age)]] for age, slots in enumerate(trail[-2::-1])]
        return np.concatenate([trail[-1], *earlier, ratio[None]])[:, :, None], total + ratio

    def _ratios(
        self, theta: Array, trail: list[Array], record: Record, last: int, keys: Keys, threads: int
    ) -> Array:
        """Draw each filter's path through the trail, and return its log ratios, the latest first."""
        noise, ratios = keyed_noise(keys.at(last), last, self.noise_size(last)), []
        # The rows that the likelihood reads are drawn first, and from the live slots alone.
        slots = np.pad(trail[-1], [(0, self.size(self.stage(last)) - len(trail[-1])), (0, 0)])
        rows = self.draw(last, slots[None], noise[None])[0]
        for age in range(len(trail)):
            step, inputs, goes_back = last - age, rows, age < len(trail) - 1
            if goes_back:
                noise = keyed_noise(keys.at(step - 1), step - 1, self.noise_size(step - 1))
                inputs = np.concatenate([trail[-2 - age][: self.live[self.stage(step - 1)]], rows, noise])
            program = self._ratio(self.stage(step), goes_back)
            found = program(theta, inputs, record.values, record.starts(step, step + 1), threads=threads)
            rows = found[:-1]
            ratios.append(found[-1])
        return np.array(ratios)


def keyed_noise(keys: Indices, step: int, size: int) -> Array:
    """Return the standard normals that those filters' paths take at a step."""
    return keyed_normals(derive_keys(keys, step), size)


def _central(theta: Array) -> int:
    """Return the column whose ranks are nearest the middle."""
    return int(
        np.abs(np.argsort(np.argsort(theta, axis=1), axis=1) - (theta.shape[1] - 1) / 2).sum(axis=0).argmin()
    )
