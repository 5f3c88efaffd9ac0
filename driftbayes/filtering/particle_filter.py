"""The particle filter for any PyMC state-space model."""

import warnings
from collections import deque
from dataclasses import asdict
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import cloudpickle
import joblib
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from driftbayes.checkpoint import Checkpointable, CheckpointError, Tree
from driftbayes.inference import errors, numerics, smc, state_space
from driftbayes.limits import check_limit
from driftbayes.parallel import map_in_order

CollapseWarning = errors.CollapseWarning
ImpossibleObservationError = errors.ImpossibleObservationError
UnfilterableModelError = errors.UnfilterableModelError

_LARGEST_SMOOTHING_BYTES = 8 * 2**30
_LARGEST_DISAGREEMENT = 1.0  # in posterior SDs


class ParticleFilter(Checkpointable):
    """Update the posterior of a PyMC model one time step at a time.

    The initial state, transition and likelihood are derived from the model's graph, and checked against its
    own joint log density. Later changes to the model do not affect the filter.

    Parameters
    ----------
    model : pm.Model
    time_dim : str
        The model's dimension that counts steps.
    particles : int
    proposal : {"auto", "bootstrap", "guided"}
        Move particles by the prior, or lean them towards each observation by the likelihood's gradients.
        "auto" guides the steps at which the bootstrap would lose more than 85% of the effective sample size.
    resampling : {"systematic", "stratified", "residual", "multinomial"}
    ess_threshold : float
        Resample when the effective sample size is below this share of the particles: 0 is never, 1 always.
    history : int
        How many past steps to keep, for ``lag=`` and :meth:`sample_paths`.
    threads : int, optional
        The most to use for large numbers of particles; by default one for each core. Results do not depend on
        it.
    random_seed : int or numpy.random.Generator, optional

    Raises
    ------
    UnfilterableModelError
        Naming the variable and the reason.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(3)}) as model:
    ...     h = pm.GaussianRandomWalk("h", sigma=0.2, init_dist=pm.Normal.dist(), dims="time")
    ...     y = pm.Normal("y", 0, pm.math.exp(h / 2), observed=[0.1, -0.4, 1.2], dims="time")
    >>> pf = db.ParticleFilter(model, random_seed=0)
    >>> result = pf.run()  # the model's own data
    >>> info = pf.step(y=0.3)  # and on from there
    >>> pf.steps
    4
    """

    _settings: smc.Settings
    _space: state_space.StateSpace
    _states: deque[smc.FilterState]  # the latest last
    _threads: int

    def __init__(
        self,
        model: Any,
        time_dim: str = "time",
        particles: int = 1000,
        *,
        proposal: str = "auto",
        resampling: str = "systematic",
        ess_threshold: float = 0.5,
        history: int = 0,
        threads: int | None = None,
        random_seed: Any = None,
    ) -> None:
        check_count("particles", particles)
        check_limit("particles", particles)
        check_count("history", history, least=0)
        if threads is not None:
            check_count("threads", threads)
        for name, value, choices in (
            ("proposal", proposal, smc.PROPOSALS),
            ("resampling", resampling, numerics.SCHEMES),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
        if not (isinstance(ess_threshold, Real) and 0 <= ess_threshold <= 1):
            raise ValueError(
                f"ess_threshold is a share of the particles, from 0 to 1, not {ess_threshold!r}."
            )
        self._settings = smc.Settings(
            int(particles), proposal, resampling, float(ess_threshold), draw_seed(random_seed)
        )
        self._space = state_space.StateSpace.from_model(model, time_dim)
        if proposal == "guided" and self._space.stages[-1].gradient is None:
            raise UnfilterableModelError(
                "The guided proposal needs continuous steps and a likelihood with a gradient. "
                "Use proposal='auto'."
            )
        self._threads = int(threads or joblib.cpu_count())
        self._states = deque([smc.initial_state(self._settings)], maxlen=history + 1)

    def __repr__(self) -> str:
        return (
            f"ParticleFilter(variables={self.variables}, particles={self._settings.particles}, "
            f"steps={self.steps}, ess={self.ess:.0f}, log_evidence={self.log_evidence:.6g})"
        )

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
        """
        state = self._states[-1]
        given = self._space.feeds.parse(data, state.steps)
        try:
            state, info = smc.step(self._space, self._settings, state, given, self._threads)
        except IndexError as error:
            raise self._out_of_range(error) from error
        if self._settings.is_collapse(info.ess):
            self._warn_of_collapse(info, f"At step {state.steps - 1}")
        self._states.append(state)
        return info

    def run(
        self,
        *,
        draws: int = 500,
        replicates: int = 1,
        smooth: bool = False,
        workers: int | None = None,
        scheduler: Any = None,
    ) -> xr.DataTree:
        """Start afresh and filter the model's own data. :meth:`step` then goes on from its end.

        Parameters
        ----------
        draws : int
            Equal-weight draws to export, for each step and replicate.
        replicates : int
            Independent filters, which appear as chains. Their spread is the only honest measure of Monte
            Carlo error. The first is this filter.
        smooth : bool
            Put whole paths in ``posterior``. This holds every step's particles in memory.
        workers : int, optional
            Local processes for the replicates. By default they run in this one.
        scheduler : str or distributed.Client, optional
            A Dask cluster for the replicates.

        Returns
        -------
        xarray.DataTree
            ``filtered`` (chain, draw, time, ...): each step given the data up to it;
            ``summary`` (statistic, time, ...): its mean, SD, 89% interval, and the mean's Monte Carlo error;
            ``posterior``: given all the data, at the last step or with ``smooth`` at every step;
            ``filter_stats`` (chain, time); ``observed_data``; and ``constant_data``.

        Warns
        -----
        CollapseWarning
            Also if the replicates disagree, which the effective sample size may not show.
        """
        runs = self._replicate(draws, replicates, smooth, workers, scheduler)
        infos = [(info, now) for run in runs for now, info in enumerate(run.infos)]
        if collapsed := [(info, now) for info, now in infos if self._settings.is_collapse(info.ess)]:
            worst, when = min(collapsed)
            count = len({now for _, now in collapsed})
            self._warn_of_collapse(
                worst, f"At {count} of {self._space.steps} steps, and worst at step {when},"
            )
        elif apart := [name for name, gap in smc.disagreements(runs).items() if gap > _LARGEST_DISAGREEMENT]:
            warnings.warn(
                f"The replicates' means of {apart} differ by more than their posterior SDs, so each has lost "
                "part of the posterior. Try more particles, or narrower priors for the static parameters.",
                CollapseWarning,
                stacklevel=2,
            )
        self._states = deque(runs[0].history, maxlen=self._states.maxlen)
        return smc.to_datatree(self._space, runs, self._settings, smooth)

    def _replicate(
        self, draws: int, replicates: int, smooth: bool, workers: int | None, scheduler: Any
    ) -> list[smc.Run]:
        check_count("draws", draws)
        check_count("replicates", replicates)
        size = 8 * self._space.steps * (self._space.stages[-1].width + 2) * self._settings.particles
        if smooth and size > _LARGEST_SMOOTHING_BYTES:
            raise ValueError(
                f"Smoothing would hold {size / 2**30:.0f} GiB of particles. "
                "Use fewer, or history= for the last steps."
            )
        here = workers is None and scheduler is None
        job = partial(
            smc.run_filter,
            self._space,
            draws=draws,
            smooth=smooth,
            keep=self._states.maxlen or 1,
            threads=self._threads if here else 1,
        )
        settings = [self._settings.replicate(number) for number in range(replicates)]
        return list(
            map(job, settings) if here else map_in_order(job, settings, workers=workers, scheduler=scheduler)
        )

    def _out_of_range(self, error: IndexError) -> ValueError:
        feeds = self._space.feeds.by_name
        names = [name for name, feed in feeds.items() if feed.whole_numbers and feed.index != name]
        return ValueError(f"One of {names} points past the end of an array in the model: {error}.")

    def _warn_of_collapse(self, info: smc.StepInfo, when: str) -> None:
        cure = (
            "proposal='auto', more particles" if self._settings.proposal == "bootstrap" else "more particles"
        )
        warnings.warn(
            f"{when} the effective sample size fell to {info.ess:.1f} of {self._settings.particles} "
            "particles, so the filter's uncertainty is not to be trusted. Look for a wild observation, or "
            f"try {cure}, a likelihood with heavier tails, or a prior that lets the state move more.",
            CollapseWarning,
            stacklevel=3,
        )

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
        return self._states[-1].ess

    @property
    def weights(self) -> NDArray[np.float64]:
        """The particles' weights, of shape (particles,), which sum to one."""
        return self._states[-1].weights

    @property
    def variables(self) -> list[str]:
        """The names of the free variables and deterministics that the filter can report."""
        return self._space.reported

    def values(self, name: str, *, lag: int = 0) -> NDArray[Any]:
        """Return each particle's value of a variable, of shape (particles, ...), to go with :attr:`weights`.

        With ``lag``, it is the value that many steps ago, given all the data so far. That needs a ``history``
        at least as long.
        """
        return np.moveaxis(self._values(name, lag), -1, 0).copy()

    def mean(self, name: str, *, lag: int = 0) -> Any:
        """Return a variable's posterior mean at the latest step, or ``lag`` steps before it."""
        return smc.moments(self._values(name, lag), self.weights)[0]

    def sd(self, name: str, *, lag: int = 0) -> Any:
        """Return a variable's posterior standard deviation; see :meth:`mean`."""
        return smc.moments(self._values(name, lag), self.weights)[1]

    def quantile(self, name: str, q: ArrayLike, *, lag: int = 0) -> Any:
        """Return a variable's posterior quantiles, with the shape of ``q`` first; see :meth:`mean`."""
        values, weights = self._values(name, lag), self.weights
        alive = weights > 0
        return np.quantile(
            values[..., alive], np.asarray(q), axis=-1, weights=weights[alive], method="inverted_cdf"
        )

    def _values(self, name: str, lag: int) -> NDArray[Any]:
        past = self._past()
        if name not in self.variables:
            raise ValueError(f"The filter does not report {name!r}. It reports {self.variables}.")
        check_count("lag", lag, least=0)
        if lag >= len(past):
            raise ValueError(
                f"lag={lag} needs history={lag} and {lag + 1} steps; the filter holds {len(past)}."
            )
        lag = 0 if self._space.variables[name].time_axis is None else lag  # a static parameter has no past
        then, chosen = past[-1 - lag], np.arange(self._settings.particles)
        for state in past[: -1 - lag : -1]:
            chosen = smc.parents(state, chosen)
        return self._space.report(
            name, then.steps - 1, then.particles[:, chosen] if lag else then.particles, then.recent
        )

    def _past(self) -> list[smc.FilterState]:
        if not self.steps:
            raise ValueError("The filter has taken no step yet. Call step() or run() first.")
        return [state for state in self._states if state.steps]

    def to_datatree(self, draws: int = 1000) -> xr.DataTree:
        """Return equal-weight draws of the latest step as ``posterior``, with its number as the time."""
        return self._export(self._past()[-1:], draws)

    def sample_paths(self, draws: int = 500) -> xr.DataTree:
        """Return backward-sampled paths through the kept ``history`` as ``posterior``."""
        if self._states.maxlen == 1:
            raise ValueError(
                "Paths need past steps. Build the filter with history=, or use run(smooth=True)."
            )
        return self._export(self._past(), draws)

    def _export(self, past: list[smc.FilterState], draws: int) -> xr.DataTree:
        check_count("draws", draws)
        path = smc.sample_paths(self._space, past, draws, smc.export_rng(self._settings, past[-1]))
        values, times = smc.path_values(self._space, past, path), [state.steps - 1 for state in past]
        return xr.DataTree.from_dict({"posterior": smc.draws_dataset(self._space, [values], times)})

    def forecast(self, steps: int = 1, /, *, draws: int = 1000, **data: Any) -> xr.DataTree:
        """Simulate the next steps, and change nothing.

        Parameters
        ----------
        steps : int
        draws : int
        **data
            Each ``pm.Data`` that varies in time, as for :meth:`step`: one value for all steps, or a sequence
            with one for each.

        Returns
        -------
        xarray.DataTree
            With the latent paths and the observed variables in ``predictions``, and step numbers as times.
        """
        check_count("steps", steps)
        check_count("draws", draws)
        state, feeds = self._states[-1], self._space.feeds
        times = range(state.steps, state.steps + steps)
        future = [feeds.parse(given, now) for given, now in zip(feeds.split(data, steps), times, strict=True)]
        try:
            values = smc.forecast(self._space, state, future, draws, smc.export_rng(self._settings, state))
        except IndexError as error:
            raise self._out_of_range(error) from error
        return xr.DataTree.from_dict(
            {"predictions": smc.draws_dataset(self._space, [values], np.array(times))}
        )

    # Saving

    def __getstate__(self) -> dict[str, Any]:
        # PyTensor's graphs hold local functions.
        return vars(self) | {"_space": cloudpickle.dumps(self._space)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _space=cloudpickle.loads(state["_space"]))

    def _to_tree(self) -> Tree:
        space = self._space
        probe = [*map(space.feeds.own, range(min(space.steps, 3))), *self._states[-1].recent[-1:]]
        return {
            "settings": asdict(self._settings),
            "time_dim": space.time_dim,
            "history": (self._states.maxlen or 1) - 1,
            "states": [state._asdict() for state in self._states],
            "model": {"outline": space.outline(), "probe": probe, "response": space.respond_to(probe)},
        }

    @classmethod
    def _from_tree(cls, tree: Tree, **code: Any) -> Self:
        if set(code) != {"model"}:
            raise CheckpointError(
                "A ParticleFilter's checkpoint holds no code: load it with model=, and only that."
            )
        settings, saved = smc.Settings(**tree["settings"]), tree["model"]
        restored = cls(code["model"], tree["time_dim"], settings.particles, history=tree["history"])
        space = restored._space
        if space.outline() != saved["outline"]:
            raise CheckpointError(
                f"The checkpoint is of another model, with {saved['outline']}, not {space.outline()}."
            )
        response = space.respond_to(saved["probe"])
        if response.shape != saved["response"].shape or not np.allclose(
            response, saved["response"], rtol=1e-8, atol=0, equal_nan=True
        ):
            raise CheckpointError(
                "The checkpoint is of another model: the variables match, but not their densities."
            )
        restored._settings = settings
        restored._states.clear()
        restored._states.extend(
            smc.FilterState(**state | {"recent": tuple(state["recent"])}) for state in tree["states"]
        )
        return restored


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise ValueError unless ``value`` is a whole number, ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def draw_seed(random_seed: Any) -> int:
    """Return the integer from which all random numbers follow."""
    try:
        return int(np.random.default_rng(random_seed).integers(2**63))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"random_seed must be a non-negative integer or a Generator, not {random_seed!r}."
        ) from error
