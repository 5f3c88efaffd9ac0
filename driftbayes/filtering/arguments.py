"""Checks on the arguments that the filter and its references share."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import joblib
import numpy as np

from driftbayes.inference import numerics, smc, state_space
from driftbayes.limits import check_limit


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise ValueError unless ``value`` is a whole number, ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def out_of_range(space: state_space.StateSpace, error: IndexError) -> ValueError:
    """Return the error for a step's data that index past the end of an array."""
    names = [name for name, feed in space.feeds.by_name.items() if feed.whole_numbers and feed.index != name]
    return ValueError(f"One of {names} points past the end of an array in the model: {error}.")


def draw_seed(random_seed: Any) -> int:
    """Return the integer from which all random numbers follow."""
    try:
        return int(np.random.default_rng(random_seed).integers(2**63))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"random_seed must be a non-negative integer or a Generator, not {random_seed!r}."
        ) from error


def count_threads(threads: int | None) -> int:
    if threads is not None:
        check_count("threads", threads)
    return int(threads or joblib.cpu_count())


def filter_settings(
    particles: int = 1000,
    *,
    parameters: str = "auto",
    proposal: str = "auto",
    resampling: str = "systematic",
    ess_threshold: float = 0.5,
    history: int = 0,
    threads: int | None = None,
    random_seed: Any = None,
) -> tuple[smc.FilterSettings, int]:
    """Return the settings and threads that the arguments of :class:`driftbayes.ParticleFilter` ask for."""
    check_count("particles", particles)
    check_limit("particles", particles)
    check_count("history", history, least=0)
    check_limit("particles in the history", int(particles) * int(history))
    check_choice("parameters", parameters, smc.PARAMETER_METHODS)
    check_choice("proposal", proposal, smc.PROPOSALS)
    check_choice("resampling", resampling, numerics.SCHEMES)
    if not (isinstance(ess_threshold, Real) and 0 <= ess_threshold <= 1):
        raise ValueError(f"ess_threshold is a share of the particles, from 0 to 1, not {ess_threshold!r}.")
    seed, threads = draw_seed(random_seed), count_threads(threads)
    settings = smc.FilterSettings(
        int(particles), proposal, resampling, float(ess_threshold), seed, parameters, int(history)
    )
    return settings, threads


def build_sampler(model: Any, time_dim: str = "time", **options: Any) -> tuple[smc.Sampler[Any], int]:
    """Return the sampler of a model that has steps, and the threads, under :func:`filter_settings`."""
    settings, threads = filter_settings(**options)
    return smc.choose_sampler(state_space.StateSpace.from_model(model, time_dim), settings), threads
