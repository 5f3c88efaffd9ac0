"""The particle filter for any PyMC state-space model."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from driftbayes.checkpoint import Checkpointable
from driftbayes.inference import errors, numerics, smc
from driftbayes.locks import exclusive

from . import fit_results, fitting, results, updating
from .arguments import check_count, filter_settings, out_of_range
from .forecasting import forecast
from .knowledge import Knowledge, Source, Stream
from .parameter_values import batch_of_values, posterior_draws
from .running import StepProgress, progress, run_replicates, warn_of_trouble

_LARGEST_SHIFT = 0.4  # posterior SDs


class ParticleFilter(Checkpointable):
    """Keep the posterior of a PyMC model up to date: a whole table at a time, or one time step at a time.

    The steps are derived from the model's graph, and checked against its own densities. What is linear and
    Gaussian, or finite, is integrated out, and static parameters are exact; :meth:`describe` says how. Later
    changes to the model do not affect the filter.

    Parameters
    ----------
    model : pm.Model
        With its data. :meth:`fit` and :meth:`update` take any model that NUTS can sample. The other methods
        need a state-space model, with at least one step of data.
    time_dim : str, default "time"
        The model's dimension that counts steps. If it has no dimension "time", the axis is inferred.
    particles : int, default 1000
        The weighted draws that stand for the posterior.
    parameters : {"auto", "deferred"}, default "auto"
        "auto" gives static parameters their exact posterior, by moves that now and then go over the past
        data. With "deferred", :meth:`step` only reweights, at a constant cost, and :meth:`fit` catches up.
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
        If the model has neither steps nor a gradient. It names the variable, the reason and the cure.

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

    _known: Knowledge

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
        settings, threads = filter_settings(
            particles,
            parameters=parameters,
            proposal=proposal,
            resampling=resampling,
            ess_threshold=ess_threshold,
            history=history,
            threads=threads,
            random_seed=random_seed,
        )
        self._known = Knowledge.before_data(*Source.of(model, time_dim), settings, threads)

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
        known, sampler = built._known, built._known.stream.sampler
        if isinstance(sampler, smc.PathSampler):  # chains on whole paths need no start from elsewhere
            built.fit(progressbar=False)
            return built
        if sampler.space.prior.parameters and not isinstance(sampler, smc.NestedSampler):
            raise ValueError("from_posterior needs exact parameters. Leave parameters='auto'.")
        names = sampler.inner.prior.names if isinstance(sampler, smc.NestedSampler) else []
        draws = posterior_draws(sampler.space, trace, names)
        if not (names and isinstance(sampler, smc.NestedSampler)):  # the data alone say it all
            built.run(draws=1, predictive=False)
            return built
        state, shift = smc.from_posterior(sampler, draws, known.threads)
        built._known = known.after_own_data(Stream.at(sampler, state))
        if shift > _LARGEST_SHIFT + 4 / sampler.filters**0.5 or state.trouble:
            message = (
                f"Moves that leave the posterior unchanged shifted the trace's draws by {shift:.1f} "
                "SDs, so it is "
                "not this model's posterior. Check that it converged on these data, or use run()."
            )
            warnings.warn(
                f"After the history, {state.trouble}" if state.trouble else message,
                errors.CollapseWarning,
                stacklevel=2,
            )
        return built

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin._known = known = copy.copy(self._known)
        known.held = known.held and Stream.at(known.held.sampler, *known.held.states)
        return twin

    def __repr__(self) -> str:
        known = self._known
        if known.fit is not None or known.held is None:
            return f"ParticleFilter(variables={self.variables}, particles={known.settings.particles})"
        return (
            f"ParticleFilter(variables={self.variables}, particles={known.settings.particles}, "
            f"steps={self.steps}, ess={self.ess:.0f}, log_evidence={known.held.states[-1].log_evidence:.6g})"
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
        Parameters: ['drift'] are exact, by IBIS with 1000 particles.
        State: 'level' is linear and Gaussian, so a Kalman filter of 1 dimension marginalises it.
        Compiled: every step.
        """
        try:
            sampler, states = self._known.stream
        except errors.UnfilterableModelError:
            return f"Steps: none. {self._known.refusal}\nFit: Hamiltonian moves on the model's joint density."
        return smc.describe(sampler, states[-1])

    # Moving on

    @exclusive
    def fit(self, *, progressbar: bool | None = None) -> xr.DataTree:
        """Draw from the posterior of all the data so far, by the quickest exact way, and go on from there.

        The data are the model's own, unless steps have been given to :meth:`step`. Then they are all the
        steps that the filter has absorbed, and the result has their numbers as its times, and no data or
        ``log_likelihood``. For those, give :meth:`update` a model of the whole table.

        Parameters
        ----------
        progressbar : bool, optional
            By default one appears after two seconds, on a terminal or in a notebook that has ipywidgets.

        Returns
        -------
        xarray.DataTree
            As from ``pm.sample``: ``posterior``, with every free variable and deterministic, and one draw for
            each particle; ``log_likelihood``; ``observed_data``; ``constant_data``; and after Hamiltonian
            moves ``sample_stats``. ``attrs["summary"]`` says how it was fitted.

        Raises
        ------
        ImpossibleObservationError
            If no value that was tried explains the data. The filter is left as it was.

        Warns
        -----
        CollapseWarning
            If the draws are not to be trusted.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(3)}) as model:
        ...     drift = pm.HalfNormal("drift")
        ...     level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2], dims="time")
        >>> db.ParticleFilter(model, random_seed=0).fit()["posterior"]["level"].shape
        (4, 250, 3)
        """
        known = self._known
        with self._progress("Fitting", progressbar) as report:
            if known.has_other_data:
                fitted = fitting.fit_stream(known, report)
                tree = fit_results.stream_tree(fitted)
            elif known.source is None:
                raise ValueError("This filter was pickled without its model. Call update(model) instead.")
            else:
                model = known.source.model()
                fitted = fitting.fit_table(known, model, None, report)
                tree = fit_results.table_tree(fitted, model)
        return self._take(fitted, tree, fitted.summary())

    @exclusive
    def update(self, model: Any, *, progressbar: bool | None = None) -> xr.DataTree:
        """Become the posterior of today's ``model``, starting from the posterior that the filter has.

        Anything may have changed: new steps, rows or groups; revised, late or withdrawn values; the order of
        the labels; even a prior. The same table again changes nothing. One line on standard error says what
        has changed, and how it was taken in.

        Parameters
        ----------
        model : pm.Model
            Built from the whole table, as for ``pm.sample``.
        progressbar : bool, optional
            As for :meth:`fit`. False also silences the line.

        Returns
        -------
        xarray.DataTree
            As from :meth:`fit`, with the line in ``attrs["summary"]``.

        Raises
        ------
        ValueError
            If the table ends before what has been absorbed. After any error the filter is as it was.

        Warns
        -----
        CollapseWarning
            If the draws are not to be trusted.

        Examples
        --------
        >>> def build(y):
        ...     with pm.Model(coords={"time": range(len(y))}) as model:
        ...         drift, start = pm.HalfNormal("drift"), pm.Normal.dist()
        ...         level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=start, dims="time")
        ...         pm.Normal("y", level, 0.5, observed=y, dims="time")
        ...     return model
        >>> pf = db.ParticleFilter(build([0.1, -0.4, 1.2]), random_seed=0)
        >>> result = pf.fit()
        >>> pf.update(build([0.1, -0.4, 1.0, 0.7])).attrs["summary"]
        "1 new step, 1 revised value of 'y'; taken in by tempering from the last posterior."
        """
        with self._progress("Updating", progressbar) as report:
            fitted, plain, changes = updating.update(
                self._known, fitting.Earlier.of(self._known), model, report
            )
            tree = fit_results.table_tree(fitted, plain)
        line = fitted.summary(changes)
        self._take(fitted, tree, line)
        if progressbar is not False:
            print(line, file=sys.stderr)
        return tree

    @staticmethod
    @contextmanager
    def _progress(title: str, show: bool | None) -> Iterator[Callable[[float], None]]:
        # Outside any model, so that nothing is added to one whose block the caller is inside.
        with progress(title, 100, show) as report, pm.Model(model=None):
            yield lambda share: report(int(100 * share))

    def _take(self, fitted: fitting.Fitted, tree: xr.DataTree, line: str) -> xr.DataTree:
        if fitted.trouble:
            warnings.warn(f"In this fit {fitted.trouble}", errors.CollapseWarning, stacklevel=4)
        tree.attrs |= {"inference_library": "driftbayes", "time_dim": fitted.known.time_dim, "summary": line}
        self._known = fitted.known
        return tree

    @exclusive
    def step(self, /, **data: Any) -> smc.StepInfo:
        """Absorb one time step. On a terminal, one that takes over two seconds shows that it is at work.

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
        known = self._known
        try:
            with StepProgress():
                sampler, state, info = known.stepped(data)
        except IndexError as error:
            raise out_of_range(known.stream.sampler.space, error) from error
        if state.trouble:
            warnings.warn(f"At step {state.steps - 1} {state.trouble}", errors.CollapseWarning, stacklevel=3)
        known.go_on(sampler, state)
        return info

    @exclusive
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
        known, sampler = self._known, self._known.stream.sampler
        runs = run_replicates(
            sampler,
            draws=draws,
            replicates=replicates,
            smooth=smooth,
            predictive=predictive,
            threads=known.threads,
            workers=workers,
            scheduler=scheduler,
            progressbar=progressbar,
        )
        warn_of_trouble(runs, stacklevel=4)
        self._known = known.after_own_data(Stream.at(smc.sampler_after(sampler, runs[0]), *runs[0].past))
        return results.run_tree(sampler.space, runs, sampler.settings, smooth)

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
        known, space = self._known, self._known.stream.sampler.space
        batch, flat = batch_of_values(space, values)
        return known.log_likelihood(flat).reshape(batch)[()]

    # The posterior now

    @property
    def steps(self) -> int:
        """How many steps have been absorbed."""
        return self._known.steps

    @property
    def log_evidence(self) -> float:
        """The estimated log density of all the observations so far. It is NaN under an improper prior.

        After a fit by Hamiltonian moves it is computed when first asked for, which takes about as long again.
        """
        if self._known.is_worn:
            self._known.fresh_stream()
        return self._known.log_evidence()

    @property
    def ess(self) -> float:
        """The effective sample size of :attr:`weights`."""
        known = self._known
        if known.fit is not None or known.held is None:
            return float(known.settings.particles)
        return known.held.sampler.ess(known.held.states[-1])

    @property
    def weights(self) -> NDArray[np.float64]:
        """The particles' weights, of shape (particles,), which sum to one."""
        known = self._known
        if known.fit is not None or known.held is None:
            return np.full(known.settings.particles, 1 / known.settings.particles)
        return known.held.sampler.weights(known.held.states[-1])

    @property
    def variables(self) -> list[str]:
        """The names of the free variables and deterministics that the filter can report."""
        known = self._known
        if known.fit is not None:
            return list(known.reported())
        return list(known.held.sampler.space.reported) if known.held else []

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
        fit, held = self._known.fit, self._held()
        if name not in self.variables:
            raise ValueError(f"The filter does not report {name!r}. It reports {self.variables}.")
        check_count("lag", lag, least=0)
        if fit is not None:
            values, axis = self._known.reported()[name], fit.time_axes.get(name)
            if axis is not None and lag >= values.shape[axis]:
                raise ValueError(f"lag={lag} needs {lag + 1} steps; {name!r} has {values.shape[axis]}.")
            return values if axis is None else values.take(-1 - lag, axis)
        sampler, states = self._known.fresh_stream()
        state = states[-1]
        if lag >= held:
            raise ValueError(f"lag={lag} needs history={lag} and {lag + 1} steps; the filter holds {held}.")
        lag = 0 if sampler.space.variables[name].time_axis is None else lag  # a static parameter has no past
        if lag:
            particles, segment = sampler.lagged(states, lag)
        else:
            particles, segment = (
                sampler.particles([state])[0],
                sampler.space.stage(state.steps - 1).segment(state.recent),
            )
        return sampler.space.report(name, state.steps - 1 - lag, particles, segment)

    def _held(self) -> int:
        """Return how many of the latest steps can be looked at."""
        known = self._known
        if known.fit is None and not known.steps:
            raise ValueError("The filter has taken no step yet. Call fit(), run() or step() first.")
        return known.settings.history + 1 if known.fit else min(known.steps, known.settings.history + 1)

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
        if not self._known.settings.history:
            raise ValueError(
                "Paths need past steps. Build the filter with history=, or use run(smooth=True)."
            )
        return self._export(self._held(), draws)

    def _export(self, steps: int, draws: int) -> xr.DataTree:
        check_count("draws", draws)
        sampler, states = self._known.fresh_stream()
        steps = min(steps, self.steps)
        first = self.steps - steps
        path, segments = sampler.paths(states, steps, draws, sampler.settings.rng(self.steps))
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
        return forecast(*self._known.fresh_stream(), steps, draws, data)
