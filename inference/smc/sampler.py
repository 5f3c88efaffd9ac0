"""What every sampler behind ``ParticleFilter`` takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import ImpossibleObservationError
from ..numerics.arrays import Array
from ..numerics.counter_rng import derive_key, generator
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .loop import Resampling

PROPOSALS = ("auto", "bootstrap", "guided")
PARAMETER_METHODS = ("auto", "kernel")

GUIDE_BELOW = 0.15
"""``proposal="auto"`` guides a step where the bootstrap would keep less than this share of the ESS."""

# Each use of random numbers within a step has its own stream.
MOVE, RESAMPLE, REJUVENATE, GUIDE, EXPORT, _STREAMS = range(6)


@dataclass(frozen=True)
class FilterSettings:
    """What stays the same from step to step; see :class:`driftbayes.ParticleFilter`."""

    particles: int
    proposal: str
    resampling: str
    ess_threshold: float
    seed: int
    parameters: str = "auto"
    history: int = 0

    def replicate(self, number: int) -> "FilterSettings":
        """Return the settings of an independent filter. Number 0 is this one."""
        return replace(self, seed=int(derive_key(self.seed, -number - 1))) if number else self

    @cached_property
    def resampler(self) -> Resampling:
        return Resampling(self.resampling, self.ess_threshold)

    def key(self, step: int, stream: int) -> int:
        """Return a key. Whatever draws from it scrambles it first, so keys need only lie far apart."""
        return (self.seed + (step * _STREAMS + stream) * 0x2545F4914F6CDD1D) % 2**62

    def rng(self, step: int, stream: int = EXPORT) -> np.random.Generator:
        """Return a generator. Results have their own, which leaves the filter's random numbers alone."""
        return generator(self.key(step, stream))


class StepInfo(NamedTuple):
    """What happened in one step.

    Attributes
    ----------
    ess : float
        The effective sample size of the step's new weights, before any resampling that followed. Where a
        guided step chose its parents by looking ahead, the children of one parent count as one.
    log_evidence_increment : float
        The log density of this step's observations, given those before.
    resampled : bool
        Whether the step resampled.
    guided : bool
        Whether it used a proposal that leans towards the data.
    """

    ess: float
    log_evidence_increment: float
    resampled: bool
    guided: bool


class SamplerState(Protocol):
    """A filter between two steps. It never changes."""

    @property
    def steps(self) -> int: ...
    @property
    def log_evidence(self) -> float: ...
    @property
    def recent(self) -> tuple[StepData, ...]:
        """The latest steps' data."""

    @property
    def trouble(self) -> str:
        """Why the latest step left the filter not to be trusted, or nothing."""


class Sampler[State: SamplerState](Protocol):
    """One way to filter. A *past* is the latest states, as many as ``memory`` asks, the present last."""

    @property
    def space(self) -> StateSpace: ...
    @property
    def settings(self) -> FilterSettings: ...

    def with_settings(self, settings: FilterSettings, exact_steps: int = 0) -> "Sampler[State]":
        """Return another filter of the same model, which can look back over at least ``exact_steps``."""

    def memory(self, steps_back: int) -> int:
        """Return how many states it takes to look back that far."""

    def start(self) -> State: ...

    def step(self, state: State, data: StepData, threads: int = 1) -> tuple[State, StepInfo]:
        """Absorb one step's data. The result does not depend on ``threads``."""

    def checked(self, state: State, threads: int) -> State:
        """Return the state, or a better one if a fit of all its data shows it to be wrong."""

    def weights(self, state: State) -> Array:
        """Return the normalised weights of ``settings.particles`` particles."""

    def ess(self, state: State) -> float: ...

    def particles(self, states: Sequence[State]) -> Array:
        """Return the model's states at steps of one stage, of shape (steps, width, particles)."""

    def lagged(self, past: Sequence[State], lag: int) -> tuple[Array, Array]:
        """Return each particle's state ``lag`` steps ago given all the data, and that step's segment."""

    def paths(
        self, past: Sequence[State], steps: int, draws: int, rng: np.random.Generator
    ) -> tuple[list[Array], list[Array]]:
        """Draw paths through the last ``steps``. Return each step's (width, draws), and its segment."""

    def outline(self) -> str:
        """Describe how a state is laid out."""

    def fits(self, state: Any) -> bool:
        """Whether a state from elsewhere has the shapes that compiled code will take it to have."""

    def footprint(self, state: State) -> int:
        """Return about how many numbers a state holds of its own."""


def is_collapse(ess: float, particles: int) -> bool:
    """Whether ``ess`` is below 10 or 0.1% of the particles, and also below a tenth of them."""
    return (ess < 10 or 1000 * ess < particles) and 10 * ess < particles


def collapse(ess: float, particles: int, proposal: str) -> str:
    """Describe a collapse, if there was one."""
    if not is_collapse(ess, particles):
        return ""
    cure = "proposal='auto', more particles" if proposal == "bootstrap" else "more particles"
    return (
        f"the effective sample size fell to {ess:.1f} of {particles} particles, so the filter's "
        "uncertainty is not "
        f"to be trusted. Look for a wild observation, or try {cure}, a likelihood with heavier tails, "
        "or a prior that lets the state move more."
    )


class SlowRouteError(Exception):
    """A sampler would stall or fail at this step, and whole paths can take over. The message says why."""

    def __init__(self, reason: str, successor: Any) -> None:
        super().__init__(reason)
        self.successor = successor


def too_far(now: int, error: ArithmeticError) -> Exception:
    """Return the error for data that tempering cannot reach."""
    return ImpossibleObservationError(
        f"The data of step {now} are too far from all that the model expects: {error}. The filter has not "
        "moved. Check the values, or use a likelihood with heavier tails; NaN skips a value."
    )


def impossible(space: StateSpace, data: StepData, now: int, segment: Array) -> Exception:
    """Return the error for data that no particle can explain."""
    stage = space.stage(now)
    # Compiled code gives NaN for an index out of range, where the interpreter says what is wrong.
    before = np.zeros((stage.transition.particle_inputs[0].type.shape[0], 1))
    try:
        (state,) = stage.transition(before, np.zeros((stage.transition_noise, 1)), *stage.arguments(segment))
        stage.interpreted_likelihood(np.zeros(state.shape), segment)
    except IndexError as error:
        if any(
            feed.whole_numbers and feed.index != name and name not in space.feeds.observed
            for name, feed in space.feeds.by_name.items()
        ):
            return error
    names = sorted(space.feeds.observed & data.keys())
    message = f"No particle can explain the values of {names} at step {now}. The filter has not moved. "
    partial = [name for name in names if np.ndim(data[name]) and np.isnan(data[name]).any()]
    return ImpossibleObservationError(
        message
        + f"If {partial[0]!r} is multivariate, its density may need a row to be all present or all NaN."
        if partial
        else message + "Check the covariates, and that the likelihood allows the values; NaN skips a value."
    )
