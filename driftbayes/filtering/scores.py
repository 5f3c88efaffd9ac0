"""Proper scores of forecasts (Gneiting and Raftery, 2007), and the naive forecast to compare them with."""

from typing import NamedTuple

import numpy as np
from scipy import special

from driftbayes.inference import numerics

type Array = numerics.Array


class Scores(NamedTuple):
    """Of one step's observations: the mean CRPS, the joint log density, and the share covered."""

    crps: float = np.nan
    log_score: float = np.nan
    coverage: float = np.nan


def of_draws(draws: Array, observed: Array, log_score: float, interval: float) -> Scores:
    """Score draws of shape (entries, draws). ``CRPS = E|X - y| - E|X - X'| / 2`` is estimated unbiasedly."""
    ordered, count = np.sort(draws.astype(float) - observed[:, None], axis=1), draws.shape[1]
    half_spread = ordered @ (2 * np.arange(count) - count + 1) / (count * (count - 1))
    low, high = np.quantile(ordered, [(1 - interval) / 2, (1 + interval) / 2], axis=1)
    crps = np.abs(ordered).mean(axis=1) - half_spread
    return Scores(crps.mean(), log_score, np.mean((low <= 0) & (high >= 0)))


def of_normal(errors: Array, sd: Array, is_count: bool, interval: float) -> Scores:
    """Score independent normal forecasts. A count has the mass within a half of it."""
    distance = np.abs(errors)
    with np.errstate(all="ignore"):  # a series that has never changed has an SD of 0
        z = np.where(distance == 0, 0.0, distance / sd)
        crps = distance * (2 * special.ndtr(z) - 1) + sd * (np.sqrt(2) * np.exp(-(z**2) / 2) - 1) / np.sqrt(
            np.pi
        )
        if is_count:
            near, far = special.log_ndtr((0.5 - distance) / sd), special.log_ndtr((-0.5 - distance) / sd)
            log_density = np.where(near == -np.inf, near, near + np.log(-np.expm1(far - near)))
        else:
            log_density = np.where(sd > 0, -(z**2) / 2 - np.log(sd * np.sqrt(2 * np.pi)), np.nan)
    covered = np.where(np.isnan(errors + sd), np.nan, z <= special.ndtri((1 + interval) / 2))
    return Scores(crps.mean(), log_density.sum(), covered.mean())


class Naive:
    """Forecasts each series by its latest value, with the SD of its own past errors at the same horizon.

    Where a step has several rows, the latest value is their mean.
    """

    def __init__(self, series: int, horizon: int) -> None:
        self._latest = np.full((horizon, series), np.nan)  # as it was 1, 2, ... steps before the next step
        self._squares = np.zeros((horizon, series))
        self._counts = np.zeros((horizon, series))

    def absorb(self, rows: Array) -> None:
        """Take one step's observations, of shape (rows, series)."""
        errors = rows[:, None] - self._latest
        self._squares += np.nansum(errors**2, axis=0)
        self._counts += np.isfinite(errors).sum(axis=0)
        present = np.isfinite(rows).sum(axis=0)
        latest = np.where(present, np.nansum(rows, axis=0) / np.maximum(present, 1), self._latest[0])
        self._latest = np.vstack([latest, self._latest[:-1]])

    def score(self, rows: Array, ahead: int, is_count: bool, interval: float) -> Scores:
        """Score the forecast of observations that are ``ahead`` steps after the last that was absorbed."""
        counts, present = self._counts[ahead - 1], np.isfinite(rows)
        sd = np.sqrt(self._squares[ahead - 1] / np.where(counts, counts, np.nan))
        errors = rows - self._latest[0]
        return of_normal(errors[present], np.broadcast_to(sd, rows.shape)[present], is_count, interval)
