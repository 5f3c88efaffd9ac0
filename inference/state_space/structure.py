"""What structure a model's steps have, and so the cheapest exact way to filter it.

The state falls into independent *units*. In each, a Kalman filter takes what is linear and Gaussian, or the
forward algorithm what is finite, and particles take the rest.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from scipy.cluster.hierarchy import DisjointSet

from ..graph import scalars
from ..graph.algebra import Summand, nonlinearities, summands
from ..graph.operations import RANDOM
from ..graph.scalars import Scalar, ancestry, support
from ..graph.tracing import trace
from .equations import Equations
from .finite import FiniteChain, find_chain
from .linear import find_linear, is_gaussian
from .parameters import Parameter
from .space import StateSpace

LARGEST_KALMAN = 150
"""Entries of a unit's linear state. The covariance is written out entry by entry."""

MOST_SAMPLED_EFFECTS = 10
"""Past this many parameters, normal effects beside any Gaussian walk are better integrated out with it."""

MOST_PARTICLE_DIMENSIONS = 2
"""Past this, particles need too many of themselves, and a Gaussian walk has a better proposal."""


@dataclass(frozen=True, eq=False)
class Unit:
    """A part of the state that neither moves nor is observed together with any other."""

    rows: list[list[int]]  # by stage
    terms: list[list[list[Scalar]]]  # by stage and then as in StepEquations: the summands that read it
    linear: frozenset[Scalar] = frozenset()
    chain: FiniteChain | None = None
    sampled: bool = True  # whether anything is left for particles
    approximated: bool = False  # whether some terms are not Gaussian in ``linear``


@dataclass(frozen=True, eq=False)
class Structure:
    equations: Equations
    units: list[Unit]

    @property
    def sampled(self) -> bool:
        return any(unit.sampled for unit in self.units)

    @property
    def approximated(self) -> bool:
        return any(unit.approximated for unit in self.units)

    @property
    def is_one_cloud(self) -> bool:
        """Whether there is nothing to be gained over a plain particle filter."""
        units = [unit for unit in self.units if unit.rows[-1]]
        return len(units) == 1 and units[0].sampled and not units[0].linear and not units[0].chain


def find_structure(space: StateSpace, given: Collection[str] = (), *, marginalise: bool = True) -> Structure:
    """Choose which parameters to integrate out with the state, other than those ``given``, and how.

    Raises
    ------
    NotImplementedError
        If the compiler has no scalar form for some part of the model.
    """
    if not marginalise:
        equations = Equations(space, ())
        return Structure(equations, [_with_sampling(equations, unit) for unit in _units(equations)])
    kinds = {
        p.name: kind for p in space.prior.parameters if p.name not in given and (kind := _kind(space, p))
    }
    widest = _absorbing(space, set(kinds))
    if not widest.sampled:
        return widest
    # Beside particles, a parameter that is never forgotten would make them degenerate.
    initial = _initial(space)
    narrow = _absorbing(space, {name for name, kind in kinds.items() if kind == "finite" or name in initial})
    if not narrow.sampled:
        return narrow
    if any(kind == "finite" and name not in initial for name, kind in kinds.items()):
        narrow = _absorbing(space, set(kinds) & initial)
    many = {p.name for p in space.prior.parameters if len(p.rows) > MOST_PARTICLE_DIMENSIONS} | initial
    walk = _absorbing(space, {name for name in many if kinds.get(name) == "Gaussian"}, with_likelihood=False)
    return (
        walk if not walk.sampled and any(_needs_more_than_particles(walk, u) for u in walk.units) else narrow
    )


def as_walks(structure: Structure) -> list[Unit] | None:
    """Return the sampled units as Gaussian walks under other likelihoods, if that is what they all are."""
    equations, units = structure.equations, [unit for unit in structure.units if unit.sampled]
    if not units or any(unit.linear or unit.chain for unit in units):
        return None
    linear = find_linear(equations, with_likelihood=False)
    walks = [_marginalised(equations, unit, linear) for unit in units]
    return walks if all(walk.approximated and not walk.sampled for walk in walks) else None


def as_chains(equations: Equations) -> list[Unit]:
    """Return the units, of which all but the last are finite chains, or raise ``NotImplementedError``."""
    *units, rest = _units(equations)
    chains = [replace(unit, chain=find_chain(equations, unit.rows)) for unit in units]
    if not all(unit.chain for unit in chains):
        raise NotImplementedError("its discrete variables are not small independent chains")
    return [_with_sampling(equations, unit) for unit in (*chains, rest)]


def _kind(space: StateSpace, parameter: Parameter) -> str | None:
    tape = scalars.Tape()
    noise = [tape.draw("Normal") for _ in range(parameter.noise_size)]
    try:
        drawn = list(trace(tape, parameter.draw, tape.vector(space.prior.width), noise)[0])
    except NotImplementedError:
        return None
    operations = {scalar.operation for scalar in ancestry(drawn)}
    if "Choice" in operations:
        return "finite" if parameter.discrete else None
    is_linear = operations & RANDOM == {"Normal"} and nonlinearities(drawn, set(noise)) == (0, [])
    return "Gaussian" if is_linear and not parameter.transformed else None


def _initial(space: StateSpace) -> set[str]:
    """Return the parameters that only set the state off: the step that repeats never reads them."""
    step = Equations(space, ()).steps[-1]
    read = support([*step.state[space.prior.width :], *step.terms])
    return {p.name for p in space.prior.parameters if not read & support(step.present[row] for row in p.rows)}


def _absorbing(space: StateSpace, names: set[str], *, with_likelihood: bool = True) -> Structure:
    """Return the structure with as many of the named parameters absorbed as can then be integrated out."""
    while True:
        while parents := names & {
            n for p in space.prior.parameters if p.name not in names for n in p.parents
        }:
            names = names - parents
        equations = Equations(space, names)
        linear = find_linear(equations, with_likelihood=with_likelihood)
        units = [_marginalised(equations, unit, linear) for unit in _units(equations)]
        last = equations.steps[-1]
        kept = {row for unit in units if unit.chain for row in unit.chain.rows[-1]}
        kept |= {row for unit in units for row in unit.rows[-1] if last.present[row] in unit.linear}
        multiplied = 0 if with_likelihood else _multiplied(last.terms, linear)
        lost = {
            p.name
            for p in space.prior.of(names).parameters
            if not kept.issuperset(p.rows) or multiplied & equations.static_bits(p.rows)
        }
        if not lost:
            return Structure(equations, units)
        names = names - lost


def _multiplied(terms: list[Scalar], linear: set[Scalar]) -> int:
    """Return the bits of what multiplies another linear part of the state, as a factor's loadings do."""
    bits = support(linear)
    products = [
        x for x in ancestry(terms, bits) if x.operation == "Mul" and all(y.support & bits for y in x.operands)
    ]
    return support(x for x in products if nonlinearities(x.operands, linear) == (0, []))


def _units(equations: Equations) -> list[Unit]:
    steps, definitions, known = equations.steps, equations.definitions(), equations.given
    terms = [[[summand.value for summand in summands(term, ~known)] for term in step.terms] for step in steps]
    links = {row | formula for row, formula in definitions} | {
        x.support for s in terms for term in s for x in term
    }
    groups = _connected({link & ~known for link in links} - {0})
    owners = {place: number for number, group in enumerate(groups) for place in _places(group)}

    def owner(scalar: Scalar) -> int:
        """Return the unit that a scalar reads. The last unit has the terms that read no state."""
        return owners.get((scalar.support & ~known).bit_length() - 1, len(groups))

    units = [Unit([[] for _ in steps], [[[] for _ in s] for s in terms]) for _ in range(len(groups) + 1)]
    for stage, step in enumerate(steps):
        for row in equations.rows(stage):
            units[owner(step.present[row])].rows[stage].append(row)
        for place, term in enumerate(terms[stage]):
            for summand in term:
                units[owner(summand)].terms[stage][place].append(summand)
    return units


def _places(bits: int) -> Iterator[int]:
    while bits:
        yield (place := bits.bit_length() - 1)
        bits ^= 1 << place


def _connected(links: Collection[int]) -> list[int]:
    """Return the unions of the sets of bits that overlap, directly or through others, in increasing order."""
    joined = DisjointSet()
    for link in links:
        first = link.bit_length() - 1
        for place in _places(link):
            joined.add(place)
            joined.merge(first, place)
    return sorted(sum(1 << place for place in group) for group in joined.subsets())


def _marginalised(equations: Equations, unit: Unit, linear: set[Scalar]) -> Unit:
    """Prefer what leaves nothing to sample, and then Kalman, since discrete states suit particles."""
    steps = equations.steps
    formulas = [
        x for k, rows in enumerate(unit.rows) for r in rows for x in (steps[k].present[r], steps[k].state[r])
    ]
    own, options = frozenset(x for x in ancestry(formulas) if x in linear), []
    if 0 < sum(steps[-1].present[row] in own for row in unit.rows[-1]) <= LARGEST_KALMAN or (
        own and not unit.rows[-1]
    ):
        is_curved = any(any(curved(unit, stage, own)) for stage in range(len(steps)))
        options.append(_with_sampling(equations, replace(unit, linear=own, approximated=is_curved)))
        # A Gaussian start to a path that is otherwise sampled is not worth the loss of its guide.
        is_renewed = any(
            x.operands for x in own.intersection(ancestry(steps[-1].state[r] for r in unit.rows[-1]))
        )
        options = options if is_renewed or not options[0].sampled else []
    if chain := find_chain(equations, unit.rows):
        options.append(_with_sampling(equations, replace(unit, chain=chain)))
    return min(options, key=lambda option: option.sampled, default=None) or _with_sampling(equations, unit)


def curved(unit: Unit, stage: int, linear: frozenset[Scalar]) -> list[list[Summand]]:
    """Return the summands of each of a stage's terms that read ``linear`` and are not Gaussian in it."""
    bits = support(linear)
    parts = [[part for value in term for part in summands(value, bits)] for term in unit.terms[stage]]
    return [[x for x in term if x.body.support & bits and not is_gaussian(x, linear)] for term in parts]


def _with_sampling(equations: Equations, unit: Unit) -> Unit:
    """Say whether a unit draws anything that is not integrated out, except in place of missing data."""
    tape, formulas = equations.tape, []
    for stage, step in enumerate(equations.steps):
        rows = set(unit.rows[stage]) - set(unit.chain.rows[stage] if unit.chain else ())
        moved = [step.state[row] for row in rows]
        gaps = [x for x in ancestry(moved) if x.operation == "NEQ" and x.operands[0] is x.operands[1]]
        present = {gap: tape.zero for gap in gaps if gap.operands[0] in step.data.fixed}
        formulas += scalars.replace(moved, present)
    return replace(
        unit, sampled=any(x.operation in RANDOM and x not in unit.linear for x in ancestry(formulas))
    )


def _needs_more_than_particles(structure: Structure, unit: Unit) -> bool:
    if not unit.approximated:
        return False
    step = structure.equations.steps[-1]
    carried = support(step.state[row] for row in unit.rows[-1])
    remembered = [
        row for row in unit.rows[-1] if step.before[row] in unit.linear and step.before[row].support & carried
    ]
    lasting = [row for row in remembered if row < structure.equations.space.prior.width]
    read = support(x for term in unit.terms[-1] for x in term)
    moving, effects = len(remembered) - len(lasting), any(step.present[row].support & read for row in lasting)
    many_effects = sum(len(p.rows) for p in structure.equations.space.prior.parameters) > MOST_SAMPLED_EFFECTS
    return moving > MOST_PARTICLE_DIMENSIONS or (moving > 0 and effects and many_effects)
