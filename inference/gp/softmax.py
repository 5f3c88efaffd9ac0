"""The softmax likelihood, and Newton's method for the mode of a posterior that has it.

Latent values and targets have shape (n_rows, n_classes). A row of targets is one-hot, times the row's weight:
the number of times that it counts. For a row of weight 1 with probabilities p, the negative Hessian of the
log likelihood is ``W = diag(p) - p p'``.
"""

from collections.abc import Callable

import numpy as np

from ..numerics.arrays import Array

type Operator = Callable[[Array], Array]


def softmax(latent: Array, axis: int = 1) -> Array:
    """Return class probabilities."""
    odds = np.exp(latent - latent.max(axis=axis, keepdims=True))
    odds /= odds.sum(axis=axis, keepdims=True)
    return odds


def log_likelihood(latent: Array, targets: Array) -> float:
    """Return the log likelihood summed over rows."""
    shifted = latent - latent.max(axis=1, keepdims=True)
    return float(np.vdot(shifted, targets) - targets.sum(axis=1) @ np.log(np.exp(shifted).sum(axis=1)))


def times_curvature(probabilities: Array, values: Array) -> Array:
    """Return ``W @ values`` for each row."""
    weighted = probabilities * values
    return weighted - probabilities * weighted.sum(axis=1, keepdims=True)


def curvature_noise(probabilities: Array, n_draws: int, rng: np.random.Generator) -> Array:
    """Draw from N(0, W) for each row. The result has shape (n_rows, n_classes, n_draws)."""
    noise = np.sqrt(probabilities)[..., None] * rng.standard_normal((*probabilities.shape, n_draws))
    return noise - probabilities[..., None] * noise.sum(axis=1, keepdims=True)


def log_determinant_slope(probabilities: Array, covariances: Array) -> Array:
    """Return the derivative of ``-log|I + K W| / 2`` in the latent values, given each row's covariance."""
    by_probability = np.einsum("icc->ic", covariances) - 2 * np.einsum(
        "icd,id->ic", covariances, probabilities
    )
    return -0.5 * times_curvature(probabilities, by_probability)


def conjugate_gradients(
    step: Callable[[Array, Array], Array], precondition: Operator, residual: Array
) -> Array:
    """Solve ``H x = residual`` roughly, and return q such that ``x = precondition(q)``.

    ``step(q, precondition(q))`` must give ``H precondition(q)``. Tracking q spares the function-space
    problem, whose preconditioner is the kernel matrix, from ever inverting that matrix.
    """
    solution = np.zeros_like(residual)
    direction, image = residual, precondition(residual)
    size = first = np.vdot(residual, image)
    for _ in range(500):
        if size <= max(1e-4 * first, 1e-24):
            break
        product = step(direction, image)
        length = size / np.vdot(image, product)
        solution += length * direction
        residual = residual - length * product
        preconditioned = precondition(residual)
        size, previous = np.vdot(residual, preconditioned), size
        direction = residual + size / previous * direction
        image = preconditioned + size / previous * image
    return solution


def find_mode(
    targets: Array,
    start: Array,
    to_latent: Operator,
    log_prior: Callable[[Array, Array], float],
    newton_step: Callable[[Array, Array], Array],
    tolerance: float = 1e-7,
) -> tuple[Array, Array, float]:
    """Climb a log posterior by Newton steps, halving any that overshoot.

    ``to_latent`` is linear in the coefficients, ``log_prior`` takes coefficients and latent values, and
    ``newton_step`` takes coefficients and probabilities. Returns the coefficients, the latent values and the
    unnormalised log posterior at the mode.
    """

    def height(coefficients: Array, latent: Array) -> float:
        return log_likelihood(latent, targets) + log_prior(coefficients, latent)

    coefficients, latent = start, to_latent(start)
    if height(coefficients, latent) < height(0 * coefficients, 0 * latent):
        coefficients, latent = 0 * coefficients, 0 * latent
    current = height(coefficients, latent)
    for _ in range(100):
        step = newton_step(coefficients, softmax(latent))
        shift = to_latent(step)
        while (reached := height(coefficients + step, latent + shift)) < current - 1e-9:
            step, shift = step / 2, shift / 2
        coefficients, latent, gain, current = coefficients + step, latent + shift, reached - current, reached
        if gain < tolerance:
            break
    return coefficients, latent, current
