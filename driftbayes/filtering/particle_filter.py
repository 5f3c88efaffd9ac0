"""The particle filter for any PyMC state-space model."""

import warnings
from collections import deque
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from driftbayes.checkpoint import Checkpointable
from driftbayes.inference import errors, numerics, smc

from . import results
from .arguments import build_sampler, check_count, out_of_range
from .forecasting import forecast
from .parameter_values import batch_of_values, posterior_draws
from .running import run_replicates, warn_of_trouble

CollapseWarning = errors.CollapseWarning
ImpossibleObservationError = errors.ImpossibleObservationError
UnfilterableModelError = errors.UnfilterableModelError

_LARGEST_SHIFT = 0.4  # posterior SDs


class ParticleFilter(Checkpointable):
    """Update the posterior of a PyMC model one time step at a time.

    The steps are derived from the model's graph, and checked against its own densities. What is linear and
    Gaussian, or finite, is integrated out, and static parameters are exact; :meth:`describe` says how. Later
    changes to the model do not affect the filter.

    Parameters
    ----------
    model : pm.Model
        A state-space model, with at least one step of data.
    time_dim : str, default "time"
        The model's dimension that counts steps. If it has no dimension "time", the axis is inferred.
    particles : int, default 1000
        The weighted draws that stand for the posterior.
    parameters : {"auto", "kernel"}, default "auto"
        "auto" gives static parameters their exact posterior, by moves that now and then go over the past
        data. "kernel" marginalises nothing and jitters them, at a constant cost and with an error that grows.
    proposal : {"auto", "bootstrap", "guided"}, default "auto"
        Move particles by the prior, or lean them towards each observation. "auto" marginalises what it can,
        and guides the rest where that pays. The other two sample the whole state.
    resampling : {"systematic", "stratified", "residual", "multinomial"}, default "systematic"
        How the ``particles`` are resampled. Inner filters always resample systematically.
    ess_threshold : float, default 0.5
        Resample when the effective sample size is below this share of the particles: 0 is never, 1 always.
    history : int, default 0
        How many past steps to keep, for ``lag=`` and :meth:`sample_paths`.
    threads : int, optional
        The most to use; by default one for each core. Results do not depend on it.
    random_seed : int or numpy.random.Generator, optional
        One seed gives one result.

    Raises
    ------
    UnfilterableModelError
        Naming the variable, the reason and the cure.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(3)}) as model:
    ...     drift = pm.HalfNormal("drift")
    ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
    ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
    >>> pf = db.ParticleFilter(model, random_seed=0)
    >>> result = pf.run()
    >>> info = pf.step(y=0.3)  # and on from there
    >>> pf.steps
    4
    """

    _sampler: smc.Sampler[Any]
    _states: deque[Any]  # the latest last
    _threads: int

    def __init__(
        self,
        model: Any,
        time_dim: str = "time",
        particles: int = 1000,
        *,
        parameters: str = "auto",
        proposal: str = "auto",
        resampling: str = "systematic",
        ess_threshold: float = 0.5,
        history: int = 0,
        threads: int | None = None,
        random_seed: Any = None,
    ) -> None:
        self._sampler, self._threads = build_sampler(
            model,
            time_dim,
            particles,
            parameters=parameters,
            proposal=proposal,
            resampling=resampling,
            ess_threshold=ess_threshold,
            history=history,
            threads=threads,
            random_seed=random_seed,
        )
        self._states = deque([self._sampler.start()], maxlen=self._sampler.memory(int(history)))

    @classmethod
    def from_posterior(cls, model: Any, trace: xr.DataTree, **options: Any) -> Self:
        """Start after the model's own data, from a posterior that was fitted to them offline.

        Only the static parameters are read. Each gets a filter of the data, and the moves that follow check
        the trace: they would shift draws that are not of this posterior.

        Parameters
        ----------
        model : pm.Model
            With the data that the trace was fitted to.
        trace : xarray.DataTree
            With a ``posterior`` group, as from ``pm.sample`` or :func:`sample_particle_mcmc`.
        **options
            For :class:`ParticleFilter`.

        Returns
        -------
        ParticleFilter
            Ready for :meth:`step`. Its :attr:`log_evidence` is estimated by importance sampling.

        Warns
        -----
        CollapseWarning
            If the trace does not seem to be this model's posterior.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> trace = db.ParticleFilter(model, random_seed=0).run()
        >>> db.ParticleFilter.from_posterior(model, trace, random_seed=0).steps
        3
        """
        built = cls(model, **options)
        sampler = built._sampler
        if sampler.space.prior.parameters and not isinstance(sampler, smc.NestedSampler):
            raise ValueError(
                "from_posterior needs exact parameters. Leave parameters='auto', and give each a "
                "prior density."
            )
        names = sampler.inner.prior.names if isinstance(sampler, smc.NestedSampler) else []
        draws = posterior_draws(sampler.space, trace, names)
        if not (names and isinstance(sampler, smc.NestedSampler)):  # the data alone say it all
            built.run(draws=1, predictive=False)
            return built
        state, shift = smc.from_posterior(sampler, draws, built._threads)
        built._states.append(state)
        if shift > _LARGEST_SHIFT + 4 / sampler.filters**0.5 or state.trouble:
            message = (
                f"Moves that leave the posterior unchanged shifted the trace's draws by {shift:.1f} "
                "SDs, so it is "
                "not this model's posterior. Check that it converged on these data, or use run()."
            )
            warnings.warn(
                f"After the history, {state.trouble}" if state.trouble else message,
                CollapseWarning,
                stacklevel=2,
            )
        return built

    def __repr__(self) -> str:
        return (
            f"ParticleFilter(variables={self.variables}, particles={self._sampler.settings.particles}, "
            f"steps={self.steps}, ess={self.ess:.0f}, log_evidence={self.log_evidence:.6g})"
        )

    def describe(self) -> str:
        """Say what is marginalised, sampled and compiled, and why.

        Returns
        -------
        str
            A line for the parameters, one for each kind of unit in the state, and one for the compiler.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> print(db.ParticleFilter(model).describe())
        Parameters: ['drift'] are exact, by IBIS with 1000 particles and a window of 32768 steps.
        State: 'level' is linear and Gaussian, so a Kalman filter of 1 dimension marginalises it.
        Compiled: every step.
        """
        return smc.describe(self._sampler, self._states[-1])

    # Moving on

    def step(self, /, **data: Any) -> smc.StepInfo:
        """Absorb one time step.

        Parameters
        ----------
        **data
            This step's value of each observed variable and each ``pm.Data`` that varies in time, without the
            time axis. What has rows comes with its rows first; their time index is left out. An observed
            value that is NaN, None or left out is missing.

        Returns
        -------
        StepInfo
            With ``ess``, ``log_evidence_increment``, ``resampled`` and ``guided``.

        Raises
        ------
        ImpossibleObservationError
            If no particle can explain the data. As with any bad input, the filter is left as it was.

        Warns
        -----
        CollapseWarning
            If the posterior is no longer to be trusted.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> db.ParticleFilter(model, random_seed=0).step(y=0.3).log_evidence_increment
        -1.06...
        """
        sampler, state = self._sampler, self._states[-1]
        try:
            state, info = sampler.step(state, sampler.space.feeds.observe(data, state.steps), self._threads)
        except IndexError as error:
            raise out_of_range(sampler.space, error) from error
        if state.trouble:
            warnings.warn(f"At step {state.steps - 1} {state.trouble}", CollapseWarning, stacklevel=2)
        self._states.append(state)
        return info

    def run(
        self,
        *,
        draws: int = 500,
        replicates: int = 1,
        smooth: bool = False,
        predictive: bool = True,
        workers: int | None = None,
        scheduler: Any = None,
        progressbar: bool | None = None,
    ) -> xr.DataTree:
        """Start afresh and filter the model's own data. :meth:`step` then goes on from its end.

        Parameters
        ----------
        draws : int, default 500
            Equal-weight draws to export, for each step and replicate.
        replicates : int, default 1
            Independent filters, which appear as chains. Their spread is the only honest measure of Monte
            Carlo error. The first is this filter.
        smooth : bool, default False
            Put whole paths in ``posterior``, as PyMC's posterior predictive and log likelihood need.
        predictive : bool, default True
            Draw each step's observations from the steps before it. A long run keeps fewer of these draws, so
            that they take at most 128 MiB.
        workers : int, optional
            Local processes for the replicates. By default they run in this one.
        scheduler : str or distributed.Client, optional
            A Dask cluster for the replicates.
        progressbar : bool, optional
            By default one appears after two seconds, on a terminal or in a notebook that has ipywidgets.

        Returns
        -------
        xarray.DataTree
            ``filtered`` (chain, draw, time, ...): each step given the data up to it;
            ``summary`` (statistic, time, ...): its mean, SD, 89% interval, and the mean's Monte Carlo error;
            ``posterior``: given all the data, at the last step or with ``smooth`` at every step;
            ``one_step_predictive`` (chain, draw, time, ...); ``filter_stats`` (chain, time);
            ``observed_data``; and ``constant_data``.

        Warns
        -----
        CollapseWarning
            Also if the replicates disagree, which the effective sample size may not show.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, random_seed=0)
        >>> result = pf.run()
        >>> result["one_step_predictive"]["y"].shape
        (1, 500, 3)
        """
        runs = run_replicates(
            self._sampler,
            draws=draws,
            replicates=replicates,
            smooth=smooth,
            predictive=predictive,
            threads=self._threads,
            workers=workers,
            scheduler=scheduler,
            progressbar=progressbar,
        )
        warn_of_trouble(runs)
        if runs[0].gave_way:
            self._sampler = self._sampler.general.because(runs[0].gave_way)
        self._states = deque(runs[0].past, maxlen=self._states.maxlen)
        return results.run_tree(self._sampler.space, runs, self._sampler.settings, smooth)

    def log_likelihood(self, /, **values: ArrayLike) -> Any:
        """Return the log likelihood of the model's own data at given parameters, and change nothing.

        The state is integrated out: exactly where it is marginalised, and otherwise by a filter of
        ``particles``, whose estimate of the likelihood is unbiased.

        Parameters
        ----------
        **values
            Each static parameter, as declared, after any batch axes. Batches broadcast against each other. A
            parameter that :meth:`describe` says is integrated out may be left out, and then is.

        Returns
        -------
        float or ndarray
            With the batch's shape. It is ``-inf`` at values that are not valid.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> db.ParticleFilter(model).log_likelihood(drift=[0.1, 1.0]).round(2)
        array([-4.64, -4.12])
        """
        space = self._sampler.space
        batch, flat = batch_of_values(space, values)
        return smc.log_likelihood(space, self._sampler.settings, flat, self._threads).reshape(batch)[()]

    # The posterior now

    @property
    def steps(self) -> int:
        """How many steps have been absorbed."""
        return self._states[-1].steps

    @property
    def log_evidence(self) -> float:
        """The estimated log density of all the observations so far."""
        return self._states[-1].log_evidence

    @property
    def ess(self) -> float:
        """The effective sample size of :attr:`weights`."""
        return self._sampler.ess(self._states[-1])

    @property
    def weights(self) -> NDArray[np.float64]:
        """The particles' weights, of shape (particles,), which sum to one."""
        return self._sampler.weights(self._states[-1])

    @property
    def variables(self) -> list[str]:
        """The names of the free variables and deterministics that the filter can report."""
        return list(self._sampler.space.reported)

    def values(self, name: str, *, lag: int = 0) -> NDArray[Any]:
        """Return each particle's value of a variable at the latest step.

        Parameters
        ----------
        name : str
            One of :attr:`variables`.
        lag : int, default 0
            Look this many steps back, given all the data so far. That needs a ``history`` at least as long.

        Returns
        -------
        ndarray of shape (particles, ...)
            To go with :attr:`weights`.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, random_seed=0)
        >>> result = pf.run()
        >>> pf.values("level").shape
        (1000,)
        """
        return np.moveaxis(self._values(name, lag), -1, 0).copy()

    def mean(self, name: str, *, lag: int = 0) -> Any:
        """Return a variable's posterior mean at the latest step.

        Parameters
        ----------
        name : str
            One of :attr:`variables`.
        lag : int, default 0
            Look this many steps back, given all the data so far. That needs a ``history`` at least as long.

        Returns
        -------
        float or ndarray
            With the variable's shape, less its time axis.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, history=1, random_seed=0)
        >>> result = pf.run()
        >>> bool(pf.mean("level", lag=1) < pf.mean("level"))
        True
        """
        return numerics.moments(self._values(name, lag), self.weights)[0]

    def sd(self, name: str, *, lag: int = 0) -> Any:
        """Return a variable's posterior standard deviation at the latest step.

        Parameters
        ----------
        name : str
            One of :attr:`variables`.
        lag : int, default 0
            Look this many steps back, given all the data so far. That needs a ``history`` at least as long.

        Returns
        -------
        float or ndarray
            With the variable's shape, less its time axis.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, random_seed=0)
        >>> result = pf.run()
        >>> bool(0.3 < pf.sd("level") < 0.6)
        True
        """
        return numerics.moments(self._values(name, lag), self.weights)[1]

    def quantile(self, name: str, q: ArrayLike, *, lag: int = 0) -> Any:
        """Return a variable's posterior quantiles at the latest step.

        Parameters
        ----------
        name : str
            One of :attr:`variables`.
        q : float or array-like
            Probabilities, from 0 to 1.
        lag : int, default 0
            Look this many steps back, given all the data so far. That needs a ``history`` at least as long.

        Returns
        -------
        float or ndarray
            With the shape of ``q`` first.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, random_seed=0)
        >>> result = pf.run()
        >>> pf.quantile("drift", [0.05, 0.95]).shape
        (2,)
        """
        values, weights = self._values(name, lag), self.weights
        alive = weights > 0
        return np.quantile(
            values[..., alive], np.asarray(q), axis=-1, weights=weights[alive], method="inverted_cdf"
        )

    def _values(self, name: str, lag: int) -> NDArray[Any]:
        sampler, state, held = self._sampler, self._states[-1], self._held()
        if name not in sampler.space.reported:
            raise ValueError(f"The filter does not report {name!r}. It reports {self.variables}.")
        check_count("lag", lag, least=0)
        if lag >= held:
            raise ValueError(f"lag={lag} needs history={lag} and {lag + 1} steps; the filter holds {held}.")
        lag = 0 if sampler.space.variables[name].time_axis is None else lag  # a static parameter has no past
        if lag:
            particles, segment = sampler.lagged(self._states, lag)
        else:
            particles, segment = (
                sampler.particles([state])[0],
                sampler.space.stage(state.steps - 1).segment(state.recent),
            )
        return sampler.space.report(name, state.steps - 1 - lag, particles, segment)

    def _held(self) -> int:
        """Return how many of the latest steps can be looked at."""
        if not self.steps:
            raise ValueError("The filter has taken no step yet. Call step() or run() first.")
        return min(self.steps, self._sampler.settings.history + 1)

    def to_datatree(self, draws: int = 1000) -> xr.DataTree:
        """Return equal-weight draws of the latest step.

        Parameters
        ----------
        draws : int, default 1000
            How many.

        Returns
        -------
        xarray.DataTree
            With the group ``posterior``, and the step's number as its time.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, random_seed=0)
        >>> result = pf.run()
        >>> pf.to_datatree()["posterior"]["level"].shape
        (1, 1000, 1)
        """
        return self._export(min(self._held(), 1), draws)

    def sample_paths(self, draws: int = 500) -> xr.DataTree:
        """Return paths through the kept ``history``, given all the data so far.

        Parameters
        ----------
        draws : int, default 500
            How many.

        Returns
        -------
        xarray.DataTree
            With the group ``posterior``, and step numbers as times.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, history=1, random_seed=0)
        >>> result = pf.run()
        >>> pf.sample_paths()["posterior"]["level"].shape
        (1, 500, 2)
        """
        if not self._sampler.settings.history:
            raise ValueError(
                "Paths need past steps. Build the filter with history=, or use run(smooth=True)."
            )
        return self._export(self._held(), draws)

    def _export(self, steps: int, draws: int) -> xr.DataTree:
        check_count("draws", draws)
        sampler, first = self._sampler, self.steps - steps
        path, segments = sampler.paths(self._states, steps, draws, sampler.settings.rng(self.steps))
        values = smc.path_values(sampler.space, first, path, segments)
        return results.posterior_tree(sampler.space, [values], pd.RangeIndex(first, self.steps))

    def forecast(self, steps: int = 1, /, *, draws: int = 1000, **data: Any) -> xr.DataTree:
        """Draw the next steps, given any of their values that are known, and change nothing.

        Parameters
        ----------
        steps : int, default 1
            How many.
        draws : int, default 1000
            Of each.
        **data
            Each ``pm.Data`` that varies in time, as for :meth:`step`: one value for all steps, or a sequence
            with one for each. Values of an observed variable are conditioned on, and its NaNs are drawn. One
            that has rows is drawn for the rows that the data give, or for one row a step if it needs no data.
            A Series, DataFrame or DataArray is matched by its labels.

        Returns
        -------
        xarray.DataTree
            With the latent paths and the observed variables in ``predictions``, and step numbers as times. If
            the model's times are dates that keep to a calendar, the coordinate ``date`` continues them.

        Warns
        -----
        CollapseWarning
            If the values that were given are so unlikely that the draws are not to be trusted.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> pf = db.ParticleFilter(model, random_seed=0)
        >>> result = pf.run()
        >>> pf.forecast(2)["predictions"]["y"].time.values
        array([3, 4])
        >>> scenario = pf.forecast(2, y=[np.nan, 3.0])["predictions"]
        >>> bool(scenario["level"].sel(time=3).mean() > pf.mean("level"))
        True
        """
        return forecast(self._sampler, self._states, steps, draws, data)
