"""All that a ``ParticleFilter`` holds: its model, the stream of steps, and any fit of the joint density."""

import math
import pickle
from collections import deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pymc as pm

from driftbayes.inference import errors, hmc, joint, numerics, smc, state_space

from .freezing import freeze, thaw

type Values = dict[str, numerics.Array]
"""Named variables as the model declares them, with draws on a last axis."""

_WORN = 0.05


@dataclass(frozen=True, eq=False)
class Source:
    """A model as it was when it was given, and its data."""

    frozen: Any  # a pickle, or the model itself if it has a part that cannot be pickled
    table: joint.Table

    @classmethod
    def of(cls, model: Any, time_dim: str) -> tuple[Self, pm.Model]:
        """Also return the model in plain tensors, which is only for use at once."""
        if not isinstance(model, pm.Model):
            raise ValueError(f"Expected a pm.Model, not a {type(model).__name__}.")
        with pm.Model(model=None):  # so that nothing is added to a model whose block the caller is inside
            plain = state_space.without_named_tensors(model)
        try:
            frozen = freeze(plain)
        except (pickle.PicklingError, TypeError, RecursionError):
            frozen = plain
        return cls(frozen, joint.Table.of(plain, time_dim)), plain

    def model(self) -> pm.Model:
        return thaw(self.frozen) if isinstance(self.frozen, bytes) else self.frozen


class Stream(NamedTuple):
    """A sampler, and its latest states with the present last."""

    sampler: smc.Sampler[Any]
    states: deque[Any]

    @classmethod
    def at(cls, sampler: smc.Sampler[Any], *states: Any) -> Self:
        return cls(sampler, deque(states, maxlen=sampler.memory(sampler.settings.history)))


@dataclass(eq=False)
class JointFit:
    """Draws of equal weight from a model's joint density."""

    free: Values
    log_density: numerics.Array
    diverged: numerics.Array
    time_axes: dict[str, int]
    support: numerics.Array  # whether each of some points far from the draws is allowed
    trouble: str = ""
    log_evidence: float = math.nan  # until it is asked for
    reported: Values = field(default_factory=dict, init=False)  # with the deterministics, once they are known


@dataclass(eq=False)
class Knowledge:
    """While there is a ``fit`` it is the posterior, and a stream is derived from it when one is needed.

    Only :meth:`go_on` changes one of these. All else that moves a filter on gives it a new one at the end.
    """

    settings: smc.FilterSettings
    threads: int
    time_dim: str
    source: Source | None  # pickles of versions before 0.2.0 have none
    held: Stream | None = None
    refusal: str = ""  # why the model has no steps
    fit: JointFit | None = None
    absorbed: joint.Table | None = None  # the data that were taken from a model, and not given to step
    given_steps: int = 0  # since then
    digests: numerics.Array | None = field(
        default=None, init=False
    )  # of those data, if they came with a file

    @classmethod
    def before_data(cls, source: Source, model: pm.Model, settings: smc.FilterSettings, threads: int) -> Self:
        """Raise UnfilterableModelError if the model has neither steps nor a gradient."""
        known = cls(settings, threads, source.table.time_dim, source)
        try:
            space = state_space.StateSpace.from_model(model, known.time_dim)
        except errors.UnfilterableModelError as error:
            is_misnamed = known.time_dim != "time" and known.time_dim not in model.coords
            if not settings.is_free or is_misnamed or joint.discrete_unknowns(model) or not model.free_RVs:
                raise
            return replace(known, refusal=str(error))
        if space.time_dim != known.time_dim and space.time_dim in model.coords and space.is_ordered:
            source = replace(source, table=joint.Table.of(model, space.time_dim))
            known = replace(known, time_dim=space.time_dim, source=source)
        sampler = smc.choose_sampler(space, settings)
        return replace(known, held=Stream.at(sampler, sampler.start()))

    @property
    def stream(self) -> Stream:
        """Raise UnfilterableModelError if the model has no steps."""
        if self.held is None and not self.refusal:
            assert self.source is not None
            assert self.fit is not None
            try:
                space = state_space.StateSpace.from_model(self.source.model(), self.time_dim)
                sampler = smc.choose_sampler(space, self.settings)
            except errors.UnfilterableModelError as error:
                self.refusal = str(error)
            else:
                sampler, states = smc.taking_over(sampler, self.fit.free, self.threads)
                self.held = Stream.at(sampler, *states)
        if self.held is None:
            raise errors.UnfilterableModelError(
                f"{self.refusal} Without steps there is no step(), run() or forecast(), but fit() and "
                "update() take the model as it is."
            )
        return self.held

    @property
    def steps(self) -> int:
        if self.held is not None:
            return self.held.states[-1].steps
        if self.fit is None or self.source is None:
            return 0
        lengths = [
            self.fit.free[name].shape[axis]
            for name, axis in self.fit.time_axes.items()
            if name in self.fit.free
        ]
        if (steps := self.source.table.steps) is not None or self.refusal:
            return steps or max(lengths, default=0)
        try:
            return self.stream.states[-1].steps
        except errors.UnfilterableModelError:
            return max(lengths, default=0)

    @cached_property
    def density(self) -> joint.JointDensity:
        assert self.source is not None
        return joint.JointDensity(self.source.model(), self.threads)

    @cached_property
    def _likelihoods(self) -> dict[frozenset[str], smc.OwnLikelihood]:
        return {}

    def log_likelihood(self, values: Values) -> numerics.Array:
        """Return that of the model's own data. The filters are kept for the next call."""
        if (names := frozenset(values)) not in self._likelihoods:
            self._likelihoods[names] = smc.OwnLikelihood(self.stream.sampler.space, self.settings, names)
        return self._likelihoods[names](values, self.threads)

    def log_evidence(self) -> float:
        """A fit by chains has none until it is asked for, since that takes about as long again."""
        if (fit := self.fit) is not None:
            if math.isnan(fit.log_evidence) and self.density.is_proper:
                with numerics.one_blas_thread():
                    points = self.density.unconstrain(fit.free)
                    points = points[:, np.isfinite(points).all(axis=0)]
                    fit.log_evidence = hmc.log_mass(self.density, points, self.settings.rng(-1))
            return fit.log_evidence
        if self.held is None:
            return 0.0
        sampler, states = self.held
        if math.isnan(states[-1].log_evidence):
            states[-1] = states[-1]._replace(log_evidence=smc.evidence_of(sampler, states[-1], self.threads))
        return states[-1].log_evidence

    @property
    def has_other_data(self) -> bool:
        """Whether the steps that have been absorbed are not just the data of the model that is held."""
        if self.given_steps or self.fit is not None or not self.steps:
            return bool(self.given_steps)
        return self.absorbed is None or self.source is None or bool(self.absorbed.changes(self.source.table))

    def own_digests(self) -> numerics.Array:
        """Return a checksum of each step that was taken from a model."""
        if self.digests is None:
            self.digests = (
                self.held.sampler.space.digests() if self.absorbed and self.held else np.empty(0, np.int64)
            )
        return self.digests

    def reported(self) -> Values:
        """Return the fit's free variables and deterministics."""
        assert self.fit is not None
        if not self.fit.reported:
            assert self.source is not None
            rng = self.settings.rng(0)
            self.fit.reported = joint.outcomes_of(
                self.source.model(), self.fit.free, rng, self.density.cost
            ).posterior
        return self.fit.reported

    def after_own_data(self, stream: Stream) -> Self:
        """Return what is known once ``stream`` has absorbed the model's own data."""
        table = self.source.table if self.source else None
        return replace(self, held=stream, fit=None, absorbed=table, given_steps=0)

    def stepped(self, given: dict[str, Any]) -> tuple[smc.Sampler[Any], Any, smc.StepInfo]:
        """Return the sampler and the state after one more step, and change nothing."""
        sampler, states = self.stream
        state = states[-1]
        if self.fit is not None or math.isnan(state.log_evidence):
            state = state._replace(log_evidence=self.log_evidence())
        if not self.defers:
            return smc.step_given(sampler, state, given, self.threads)
        still = sampler.with_settings(replace(self.settings, ess_threshold=0.0))
        successor, state, info = smc.step_given(still, state, given, self.threads)
        successor = sampler if successor is still else successor.with_settings(self.settings)
        return successor, state._replace(trouble=""), info

    @property
    def defers(self) -> bool:
        """Whether steps leave the moves of the parameters to a later fit."""
        is_asked = self.settings.parameters == "deferred" and self.held is not None
        return is_asked and bool(self.stream.sampler.space.prior.parameters)

    @property
    def is_worn(self) -> bool:
        """Whether such steps have left too few particles to report."""
        if not self.defers or self.fit is not None or not self.given_steps:
            return False
        return self.stream.sampler.ess(self.stream.states[-1]) < _WORN * self.settings.particles

    def fresh_stream(self) -> Stream:
        """Return the stream, or raise ValueError if it has worn out."""
        if self.is_worn:
            raise ValueError(
                f"With parameters='deferred', under {_WORN:.0%} of the particles still count, so the "
                "posterior has worn out. Call fit() to catch up. Steps can go on meanwhile."
            )
        return self.stream

    def go_on(self, sampler: smc.Sampler[Any], state: Any) -> None:
        """Take what :meth:`stepped` returned."""
        if self.held is not None and sampler is self.held.sampler:
            self.held.states.append(state)
        else:
            self.held = Stream.at(sampler, state)
        self.fit, self.given_steps = None, self.given_steps + 1
