"""A guided proposal for an inner filter's few normal draws, written into its compiled step.

Each particle climbs from its own prediction, so particles in different modes stay in them. The weights use
the true density of what was drawn, and the choice to guide is made beforehand, so the evidence is unbiased.
"""

import math
from itertools import combinations

from ..graph.scalars import Scalar, ancestry, replace, support
from ..state_space.stage import guarded, summed_over_rows
from .beliefs import Belief

MOST_GUIDED_DRAWS = 4
_PRIOR_SHARE = 0.2  # of the draws, which bounds the weights however poor the quadratic is
_ITERATIONS = 6
_WIDENING = 1.15
_LONGEST_STEP = 6.0  # prior SDs


class GuidedBelief(Belief):
    """A sampled unit whose normal draws lean towards the observation."""

    def guided_draws(self, stage: int) -> list[Scalar]:
        """Return the normal draws that the likelihood depends on, unless there are too many."""
        moved = self.moved(stage)
        read = support(x for term in self.terms(stage, moved) for x in term)
        normals = [x for x in ancestry(moved.values()) if x.operation == "Normal" and x.support & read]
        # A count drawn given a normal is no smooth function of it.
        rough = support(
            x for x in ancestry(moved.values()) if x.operation in ("Poisson", "Binomial", "Choice")
        )
        normals = [x for x in normals if not x.support & rough]
        return normals if len(normals) <= MOST_GUIDED_DRAWS else []

    def step(self, stage: int) -> tuple[list[Scalar], Scalar]:
        normals, tape = self.guided_draws(stage), self.tape
        if not normals:
            return super().step(stage)
        mode, root = self._laplace(stage, normals)
        # x = mode + inverse(root') z, with some drawn from the prior instead
        steered = [
            m + _WIDENING * x for m, x in zip(mode, _solve(root, normals, transposed=True), strict=True)
        ]
        from_prior = tape.apply("Uniform", self.equations.spare_stream).below(_PRIOR_SHARE)
        drawn = [from_prior.choose(z, x) for z, x in zip(normals, steered, strict=True)]
        offsets = [(x - m) / _WIDENING for x, m in zip(drawn, mode, strict=True)]
        white = [tape.dot((root[j][i] for j in range(i, len(root))), offsets[i:]) for i in range(len(root))]
        log_ratio = 0.5 * (tape.dot(drawn, drawn) - tape.dot(white, white))
        log_ratio += tape.sum((line[-1] / _WIDENING).log() for line in root)
        correction = tape.apply("Softplus", log_ratio + math.log((1 - _PRIOR_SHARE) / _PRIOR_SHARE))
        state, log_likelihood = self._at(stage, dict(zip(normals, drawn, strict=True)))
        return state, guarded(log_likelihood - correction - math.log(_PRIOR_SHARE), state)

    def _at(self, stage: int, draws: dict[Scalar, Scalar]) -> tuple[list[Scalar], Scalar]:
        moved = self.moved(stage)
        state = replace([*moved.values()], draws)
        terms = self.terms(stage, dict(zip(moved, state, strict=True)))
        return state, summed_over_rows(
            [self.tape.sum(term) for term in terms], self.equations.steps[stage].data
        )

    def _laplace(self, stage: int, normals: list[Scalar]) -> tuple[list[Scalar], list[list[Scalar]]]:
        """Return the draws' posterior mode and its precision's Cholesky factor, by finite differences."""
        tape, size = self.tape, len(normals)
        mode, gaps = [tape.zero] * size, [tape.constant(0.3)] * size

        def height(*nudges: tuple[int, int]) -> Scalar:
            point = [x + tape.sum(sign * gaps[i] for j, sign in nudges if j == i) for i, x in enumerate(mode)]
            return self._at(stage, dict(zip(normals, point, strict=True)))[1]

        for _ in range(_ITERATIONS):
            centre, up, down = (
                height(),
                [height((i, 1)) for i in range(size)],
                [height((i, -1)) for i in range(size)],
            )
            bend = {
                (i, i): _finite((2 * centre - up[i] - down[i]) / (gaps[i] * gaps[i])) for i in range(size)
            }
            for j, i in combinations(range(size), 2):
                bend[i, j] = _finite((up[i] + up[j] - centre - height((i, 1), (j, 1))) / (gaps[i] * gaps[j]))
            root: list[list[Scalar]] = []
            for i in range(size):
                line: list[Scalar] = []
                for j in range(i):
                    line.append((bend[i, j] - tape.dot(line, root[j][:j])) / root[j][j])
                root.append([*line, (1 + bend[i, i] - tape.dot(line, line)).at_least(1.0).sqrt()])
            slope = [_finite((up[i] - down[i]) / (2 * gaps[i])) - mode[i] for i in range(size)]
            change = _solve(root, _solve(root, slope, transposed=False), transposed=True)
            mode = [
                x - (-d.at_least(-_LONGEST_STEP)).at_least(-_LONGEST_STEP)
                for x, d in zip(mode, change, strict=True)
            ]
            gaps = [0.3 / line[-1] for line in root]
        return mode, root


def _finite(value: Scalar) -> Scalar:
    return value.tape.apply("Both", value.tape.apply("Abs", value).below(1e100), value)


def _solve(root: list[list[Scalar]], vector: list[Scalar], *, transposed: bool) -> list[Scalar]:
    solution: dict[int, Scalar] = {}
    for i in sorted(range(len(root)), reverse=transposed):
        known = root[i][i].tape.sum(
            (root[j][i] if transposed else root[i][j]) * x for j, x in solution.items()
        )
        solution[i] = (vector[i] - known) / root[i][i]
    return [solution[i] for i in range(len(root))]
