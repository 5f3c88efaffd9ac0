"""Find the part of a state that takes only a few values, and the chances of moving between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..graph.operations import RANDOM
from ..graph.scalars import Scalar, ancestry, replace, support
from .equations import Equations

MOST_REGIMES = 128

type Regime = tuple[float, ...]
"""One value for each finite row."""


@dataclass(frozen=True)
class FiniteChain:
    """Each list has an entry for every stage."""

    rows: list[list[int]]
    regimes: list[list[Regime]]
    moves: list[dict[tuple[Regime, Regime], Scalar]]  # the chance of (earlier, later)


def find_chain(equations: Equations, rows: Sequence[Sequence[int]]) -> FiniteChain | None:
    """Return the chain among a unit's ``rows``, if all that its discrete choices reach has few values."""
    if not _choices(equations, rows):
        return None
    steps, finite = equations.steps, finite_rows(equations, rows)

    regimes: list[list[Regime]] = []
    moves: list[dict[tuple[Regime, Regime], Scalar]] = []
    for stage, step in enumerate(steps):
        earlier: list[Regime] = regimes[-1] if stage else [()]
        later = earlier if stage == len(steps) - 1 else []  # which then grows until nothing new is reached
        moves.append({})
        for start in earlier:
            known = {
                step.before[row]: equations.tape.constant(x)
                for row, x in zip(finite[stage - 1], start, strict=False)
            }
            for outcome, chance in _outcomes(
                replace([step.state[row] for row in finite[stage]], known), equations.tape.one
            ):
                drawn = any(scalar.operation in RANDOM for scalar in ancestry([chance]))
                if support(outcome) or drawn or len(later) > MOST_REGIMES:
                    return None
                end = tuple(float(value.value) for value in outcome)
                later += [end] if end not in later else []
                moves[-1][start, end] = moves[-1].get((start, end), equations.tape.zero) + chance
        regimes.append(later)
    return FiniteChain(finite, regimes, moves)


def finite_rows(equations: Equations, rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return those of each stage's ``rows`` that discrete choices reach."""
    bits = support(map(_stream, _choices(equations, rows)))
    while True:
        finite = [_reached(equations, stage, own, bits) for stage, own in enumerate(rows)]
        reached = support(
            s.present[row] for s, own in zip(equations.steps, finite, strict=True) for row in own
        )
        if not reached & ~bits:
            return finite
        bits |= reached


def _choices(equations: Equations, rows: Sequence[Sequence[int]]) -> list[Scalar]:
    formulas = [step.state[row] for step, own in zip(equations.steps, rows, strict=True) for row in own]
    return [scalar for scalar in ancestry(formulas) if scalar.operation == "Choice"]


def _stream(choice: Scalar) -> Scalar:
    """Return the choice's own uniform draw, which was made after those of its masses."""
    uniforms = [x for x in ancestry(choice.operands[:1]) if x.operation == "Uniform"]
    return uniforms[-1] if uniforms else choice.tape.zero


def _reached(equations: Equations, stage: int, rows: Sequence[int], bits: int) -> list[int]:
    alike = [step for k, step in enumerate(equations.steps) if equations.layout(k) == equations.layout(stage)]
    return [row for row in rows if any(step.state[row].support & bits for step in alike)]


def _outcomes(values: list[Scalar], chance: Scalar, depth: int = 0) -> Iterator[tuple[list[Scalar], Scalar]]:
    """Yield what ``values`` become under each way in which their choices can fall, with its chance."""
    choice = next((scalar for scalar in ancestry(values) if scalar.operation == "Choice"), None)
    if choice is None or 2**depth > MOST_REGIMES:
        yield values, chance
        return
    tape, masses = choice.tape, choice.operands[1:]
    for position, mass in enumerate(masses):
        if mass is not tape.zero:
            share = mass.below(0.0).choose(float("nan"), mass / tape.sum(masses))
            yield from _outcomes(
                replace(values, {choice: tape.constant(position)}), chance * share, depth + 1
            )
