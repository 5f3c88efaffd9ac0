"""Find the part of a state that is linear and Gaussian given the rest."""

from collections.abc import Collection

from ..graph.algebra import Summand, nonlinearities, summands
from ..graph.scalars import Scalar, ancestry, support
from .equations import Equations


def find_linear(equations: Equations, *, with_likelihood: bool = True) -> set[Scalar]:
    """Return the normal draws, and the inputs for the rows that they reach, which a Kalman filter can carry.

    It starts from them all. Whatever enters other than linearly must be sampled, and so must its ancestors.
    """
    steps, definitions = equations.steps, equations.definitions()
    formulas = [step.state[row] for stage, step in enumerate(steps) for row in equations.rows(stage)]
    rows = [step.present[row] for stage, step in enumerate(steps) for row in equations.rows(stage)]
    normals = [scalar for scalar in ancestry(formulas) if scalar.operation == "Normal"]
    statics = equations.static_bits(range(equations.space.prior.width)) | support(equations.statics)
    sampled = 0
    while True:
        sampled = _closure(sampled, definitions)
        bits = _closure(support(normals) & ~sampled, [(formula, row) for row, formula in definitions])
        linear = {scalar for scalar in (*normals, *rows) if scalar.support & bits}
        checked, curved = list(formulas), 0
        for term in [term for step in steps for term in step.terms] if with_likelihood else ():
            for summand in summands(term, bits):
                if summand.body.operation == "Sqr":
                    checked += summand.body.operands
                else:
                    curved |= summand.body.support & bits
        found, products = nonlinearities(checked, linear)
        # A product is linear in either side given the other. Keep the side that changes with time.
        sides = [min(pair, key=lambda side: (bool(side & ~statics), side.bit_count())) for pair in products]
        dropped = found or curved or next((side for side in sides if not side & ~statics), sides and sides[0])
        if not dropped:
            return linear
        sampled |= dropped


def is_gaussian(summand: Summand, linear: Collection[Scalar]) -> bool:
    """Whether a term of the log likelihood is a multiple of the square of something linear."""
    return summand.body.operation == "Sqr" and nonlinearities(summand.body.operands, linear) == (0, [])


def _closure(bits: int, implications: list[tuple[int, int]]) -> int:
    """Add the second of each pair whose first meets ``bits``, until nothing changes."""
    while True:
        known = bits
        for cause, effect in implications:
            bits |= effect if cause & bits else 0
        if bits == known:
            return bits
