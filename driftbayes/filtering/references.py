"""Offline posteriors with their convergence checked: NUTS, and particle MCMC where NUTS cannot go."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from driftbayes.inference import errors, reference, state_space
from driftbayes.limits import check_limit
from driftbayes.parallel import map_in_order

from . import results
from .arguments import check_count, count_threads, draw_seed
from .coordinates import storable
from .running import progress

_THINNINGS = 1, 4, 16


class ReferenceWarning(UserWarning):
    """The chains have not converged, so their draws are no reference."""


def sample_reference(
    model: Any,
    *,
    time_dim: str = "time",
    draws: int = 1000,
    tune: int = 1000,
    chains: int = 4,
    target_accept: float = 0.9,
    random_seed: Any = None,
) -> xr.DataTree:
    """Sample a model with NUTS, and check that the chains have converged.

    Chains start at the model's ``initval`` where it sets one. Otherwise they start on a particle filter's
    paths, which keeps classes from swapping, or at PyMC's default point if the model cannot be filtered. If
    R-hat is above 1.02, a bulk ESS is below 400 or more than 0.1% of transitions diverge, it samples once
    more, with smaller steps and three times the draws. A model with discrete variables, or with no density,
    goes to :func:`sample_particle_mcmc`.

    Parameters
    ----------
    model : pm.Model
        Any model that NUTS or the filter can run.
    time_dim : str, default "time"
        As for :class:`ParticleFilter`.
    draws, tune : int, default 1000
        Kept and discarded iterations of each chain.
    chains : int, default 4
        Two or more.
    target_accept : float, default 0.9
        As for ``pm.sample``.
    random_seed : int or numpy.random.Generator, optional
        One seed gives one result.

    Returns
    -------
    xarray.DataTree
        Its ``attrs`` hold ``sampler``, ``converged``, ``problems``, ``max_r_hat``, ``min_ess_bulk`` and
        ``divergences``.

    Warns
    -----
    ReferenceWarning
        If the checks still fail.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     wet = pm.Bernoulli("wet", 0.3, shape=3)
    ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2])
    >>> db.sample_reference(model, random_seed=0).attrs["sampler"]
    'PMMH'
    """
    sample = reference_sampler(draws, tune, chains, target_accept, draw_seed(random_seed))
    try:
        space = state_space.StateSpace.from_model(model, time_dim)
    except errors.UnfilterableModelError:
        space = None
    return _checked(sample(model, space)(None))


def reference_sampler(
    draws: int, tune: int, chains: int, target_accept: float, seed: int
) -> Callable[[Any, state_space.StateSpace | None], Callable[[int | None], xr.DataTree]]:
    """Check the options. Return what, given a model and any steps of it, samples it up to a step or whole."""
    _check_lengths(draws, tune, chains)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    lengths: Any = {"draws": draws, "tune": tune, "chains": chains, "seed": seed}

    def of_model(model: Any, space: state_space.StateSpace | None) -> Callable[[int | None], xr.DataTree]:
        model = model if space is None else state_space.without_named_tensors(model)
        by_nuts = space is None or reference.nuts_can_run(model)
        starts = reference.filtered_starts(space, seed) if space is not None and by_nuts else {}

        def up_to(step: int | None) -> xr.DataTree:
            if space is None:
                return storable(reference.sample_nuts(model, starts, target_accept=target_accept, **lengths))
            early = None if not by_nuts else model if step is None else reference.up_to(model, space, step)
            if early is None:
                return _particle_mcmc(space, space.steps if step is None else step + 1, **lengths)
            return storable(reference.sample_nuts(early, starts, target_accept=target_accept, **lengths))

        return up_to

    return of_model


def sample_particle_mcmc(
    model: Any,
    *,
    time_dim: str = "time",
    draws: int = 1000,
    tune: int = 500,
    chains: int = 4,
    particles: int | None = None,
    threads: int | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progressbar: bool | None = None,
    random_seed: Any = None,
) -> xr.DataTree:
    """Sample the parameters and whole paths of any model that the filter can run, and check convergence.

    This is particle marginal Metropolis-Hastings, which integrates out what the filter does. A pilot filter
    gives the chains their starts, proposals and number of particles. If R-hat is above 1.02 or a bulk ESS is
    below 400, the chains run again for 4 and then 16 times as long, thinned to the same ``draws``.
    Many finite chains on a shared state are summed out instead, and Hamiltonian chains sample the rest.

    Parameters
    ----------
    model : pm.Model
        Its states may be discrete, or have no density.
    time_dim : str, default "time"
        As for :class:`ParticleFilter`.
    draws : int, default 1000
        Kept from each chain.
    tune : int, default 500
        Iterations discarded before them.
    chains : int, default 4
        Two or more.
    particles : int, optional
        In each of PMMH's filters. By default, enough for a log likelihood whose variance is below 1.
    threads : int, optional
        The most to use in this process; by default one for each core.
    workers : int, optional
        Local processes for the chains. By default they run in this one.
    scheduler : str or distributed.Client, optional
        A Dask cluster for the chains.
    progressbar : bool, optional
        As for :meth:`ParticleFilter.run`.
    random_seed : int or numpy.random.Generator, optional
        One seed gives one result, wherever the chains run.

    Returns
    -------
    xarray.DataTree
        With ``posterior``, ``sample_stats``, ``observed_data`` and ``constant_data``. Its ``attrs`` are those
        of :func:`sample_reference`, and ``thin``.

    Warns
    -----
    ReferenceWarning
        If the checks still fail.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(4)}) as model:
    ...     wet = pm.Bernoulli("wet", pm.Beta("chance", 2, 2), dims="time")
    ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 2.2], dims="time")
    >>> db.sample_particle_mcmc(model, random_seed=0)["posterior"]["wet"].shape
    (4, 1000, 4)
    """
    _check_lengths(draws, tune, chains)
    if particles is not None:
        check_count("particles", particles)
        check_limit("particles", particles)
    seed, threads = draw_seed(random_seed), count_threads(threads)
    space = state_space.StateSpace.from_model(model, time_dim)
    options = particles, threads, workers, scheduler, progressbar
    return _checked(_particle_mcmc(space, space.steps, draws, tune, chains, seed, *options))


def _particle_mcmc(
    space: state_space.StateSpace,
    steps: int,
    draws: int,
    tune: int,
    chains: int,
    seed: int,
    particles: int | None = None,
    threads: int | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progressbar: bool | None = None,
) -> xr.DataTree:
    threads, is_local = count_threads(threads), workers is None and scheduler is None
    with progress("Tuning", steps, progressbar) as report:
        summed = None if particles else reference.SummedChains.of(space, steps)
        shared = summed or reference.Chains.tuned(space, steps, particles, seed, threads, report)
    times = space.coords.get(space.time_dim, pd.RangeIndex(steps))[:steps]
    for thin in _THINNINGS:
        job = partial(shared.sample, tune=tune, draws=draws, thin=thin, threads=threads if is_local else 1)
        seeds, found = np.random.default_rng([seed, thin]).integers(2**63, size=chains).tolist(), []
        with progress("Sampling", chains, progressbar) as report:
            for chain in (
                map(job, seeds)
                if is_local
                else map_in_order(job, seeds, workers=workers, scheduler=scheduler)
            ):
                found.append(chain)
                report(len(found))
        stats = xr.Dataset(
            {name: (("chain", "draw"), [own[name] for _, own in found]) for name in found[0][1]}
        )
        posterior = results.draws_dataset(space, [values for values, _ in found], times)
        tree = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": results.labelled(space, stats)})
        tree.attrs = {"inference_library": "driftbayes", "sampler": shared.name}
        tree.attrs |= {"thin": thin} | reference.diagnose(tree, list(map(str, posterior.data_vars)))
        if tree.attrs["converged"] or draws * chains < reference.LEAST_ESS:
            break
    return results.with_data(space, tree) if steps == space.steps else tree


def _check_lengths(draws: int, tune: int, chains: int) -> None:
    check_count("draws", draws, least=4)
    check_count("tune", tune)
    check_count("chains", chains, least=2)


def _checked(tree: xr.DataTree) -> xr.DataTree:
    if not tree.attrs["converged"]:
        sampler, problems = tree.attrs["sampler"], tree.attrs["problems"]
        message = f"{sampler} has not converged: {problems}. Try more draws, or another parameterisation."
        warnings.warn(message, ReferenceWarning, stacklevel=3)
    return tree
