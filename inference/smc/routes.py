"""Choose the cheapest exact sampler that a model's structure allows, and say what it does."""

from collections import Counter
from typing import Any

from ..errors import UnfilterableModelError
from ..filters.inner import FEW_PARAMETERS, InnerFilter
from ..graph.scalars import support
from ..graph.tracing import trace
from ..state_space.space import StateSpace
from ..state_space.structure import Structure, Unit
from .cloud import CloudSampler
from .inner_particles import InnerParticleSampler
from .inner_sites import SiteSampler
from .nested import NestedSampler
from .path_sampler import PathSampler
from .pilot import (
    MOST_COUPLED,
    bootstrap_serves,
    coupled_entries,
    general_route,
    has_gradient,
    sums_many_chains,
)
from .sampler import FilterSettings, Sampler


def nested_sampler(space: StateSpace, settings: FilterSettings, exact_steps: int = 0) -> NestedSampler:
    """Asking for a proposal by name is asking for particles, so then nothing is marginalised."""
    inner = InnerFilter(space, marginalise=settings.proposal == "auto")
    kind = InnerParticleSampler if inner.sampled else SiteSampler if inner.laplace else NestedSampler
    return kind(inner, settings, exact_steps)


def choose_sampler(
    space: StateSpace, settings: FilterSettings, may_start_with_paths: bool = True
) -> Sampler[Any]:
    """Return the sampler for a model. A nested one may later give way to whole paths."""
    if settings.proposal == "guided" and space.stages[-1].gradient is None:
        raise UnfilterableModelError(
            "The guided proposal needs continuous steps and a likelihood with a gradient. Use "
            "proposal='auto'."
        )
    if settings.parameters == "kernel":
        return CloudSampler(space, settings)
    for parameter in space.prior.parameters:
        if parameter.log_prior is None:
            raise UnfilterableModelError(
                f"Cannot filter {parameter.name!r}: PyMC finds no density for its prior, and exact moves "
                "need one. Give it a logp, or declare it as a function of other random variables."
            )
    if not space.prior.parameters and settings.proposal != "auto":
        return CloudSampler(space, settings)
    general = general_route(space, settings)
    if may_start_with_paths and general and sums_many_chains(general):
        return general.because("the finite chains share a continuous state")
    if may_start_with_paths and general and (count := coupled_entries(general)):
        return general.because(f"{count} entries of each step are not Gaussian, and depend on each other")
    nested = nested_sampler(space, settings)
    if general and nested.inner.is_random and has_gradient(general):
        nested = nested.with_general(general)
    structure, size = nested.inner.structure, len(nested.inner.prior.rows)
    if may_start_with_paths and nested.general and size > FEW_PARAMETERS:
        return nested.general.because(f"there are {size} parameters, and the state cannot be marginalised")
    is_one_cloud = nested.inner.sampled and (structure is None or structure.is_one_cloud)
    is_wide = nested.general and space.chart(space.steps).size > MOST_COUPLED and nested.inner.obstacle
    if may_start_with_paths and nested.general and is_one_cloud and is_wide and not bootstrap_serves(space):
        return nested.general.because(nested.inner.obstacle)
    return CloudSampler(space, settings) if is_one_cloud and not space.prior.parameters else nested


def describe(sampler: Sampler[Any], state: Any) -> str:
    """Return a line each for the parameters, the parts of the state, and what is compiled."""
    space, names = sampler.space, sampler.space.prior.names
    if isinstance(sampler, PathSampler):
        names, chains = sampler.density.prior.names, sampler.density.chains
        paths = f"{sampler.settings.particles} whole paths, with Hamiltonian moves, because {sampler.reason}."
        summed = f"given a path, the forward algorithm sums over each of {chains} finite chains."
        return _lines(
            f"{names} are exact, and move with the state." if names else "none.",
            [paths, summed] if chains else [paths],
            "the gradient of all the steps.",
        )
    if not isinstance(sampler, NestedSampler):
        is_compiled = space.stages[-1].bootstrap_program is not None
        return _lines(
            f"{names} ride in the particles and move by Liu and West's kernel. That is approximate."
            if names
            else "none.",
            [
                f"sampled by {sampler.settings.particles} particles, with the "
                f"{sampler.settings.proposal!r} proposal."
            ],
            "every step."
            if is_compiled
            else "no. The step has an operation with no scalar form, so it is interpreted.",
        )
    inner, theta = sampler.inner, sampler.inner.prior.names
    absorbed = [name for name in names if name not in theta]
    parameters = [f"{absorbed} are integrated out with the state."] if absorbed else []
    sampling = f"{state.effort.particles} {'guided' if state.effort.guided else 'bootstrap'} particles"
    if theta:
        method = (
            f"{'SMC²' if inner.sampled or inner.has_keyed_paths else 'IBIS'} with {sampler.filters} particles"
        )
        if inner.marginal is not None:
            method += " and Hamiltonian moves"
        if inner.is_random:
            method += f" and a window of {sampler.window(state)} steps"
        parameters.insert(0, f"{theta} are exact, by {method}.")
        sampling += " so far"
    if state.effort.approximated:
        sampling += (
            f", after paths of a Gaussian with exact weights up to step {state.effort.approximated - 1}"
        )
    if inner.structure is None:
        found = [f"sampled by {sampling}." if inner.sampled else "determined by the parameters and the data."]
        return _lines(
            " ".join(parameters) or "none.", found, f"no, because {inner.obstacle}. It is interpreted."
        )
    units = Counter(
        _describe_unit(inner.structure, unit, sampling) for unit in inner.structure.units if unit.rows[-1]
    )
    found = [
        text if count == 1 else f"{count} independent units, each: {text}" for text, count in units.items()
    ]
    if inner.obstacle:
        found.append(f"Nothing is marginalised, because {inner.obstacle}.")
    return _lines(
        " ".join(parameters) or "none.", found or ["none: the likelihood has a closed form."], "every step."
    )


def _lines(parameters: str, state: list[str], compiled: str) -> str:
    return "\n".join(
        [f"Parameters: {parameters}", *(f"State: {line}" for line in state), f"Compiled: {compiled}"]
    )


def _describe_unit(structure: Structure, unit: Unit, sampling: str) -> str:
    present = structure.equations.steps[-1].present
    finite = unit.chain.rows[-1] if unit.chain else []
    linear = [row for row in unit.rows[-1] if present[row] in unit.linear]
    rest = [row for row in unit.rows[-1] if row not in (*finite, *linear)]
    parts = []
    if unit.chain:
        parts.append(
            f"{_names(structure, finite)} is finite, so the forward algorithm sums over its "
            f"{len(unit.chain.regimes[-1])} regimes"
        )
    if linear:
        size = f"{len(linear)} dimension{'s' * (len(linear) > 1)}"
        given = " given the rest" if unit.sampled else ""
        how = (
            f"is a Gaussian walk under another likelihood, so a Kalman filter of {size} proposes its "
            "paths, with exact weights"
            if unit.approximated
            else f"is linear and Gaussian{given}, so a Kalman filter of {size} marginalises it"
        )
        parts.append(f"{_names(structure, linear)} {how}")
    if unit.sampled:
        parts.append(f"{_names(structure, rest)} is sampled by {sampling}")
    elif rest:
        parts.append(f"{_names(structure, rest)} is determined by the parameters and the data")
    return "; ".join(parts) + "."


def _names(structure: Structure, rows: list[int]) -> str:
    """Return the free variables that have entries in those rows."""
    equations, step = structure.equations, structure.equations.steps[-1]
    stage, bits = equations.space.stages[-1], support(step.present[row] for row in rows)
    entries = trace(equations.tape, stage.paths, step.present, *stage.data_inputs(equations.tape)[1])
    names = [
        key[0] for key, entry in zip(stage.path_keys, entries, strict=True) if support(entry.flat) & bits
    ]
    names += [p.name for p in equations.space.prior.parameters if set(p.rows) & set(rows)]
    found = [repr(name) for name in dict.fromkeys(names)]
    return f"the part with {', '.join(found)}" if found[1:] else "".join(found) or "what it remembers"
