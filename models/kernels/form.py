"""A kernel taken apart into plain data, to be saved, or rebuilt with its parameters as unknowns."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.gp import cov
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.basic import Variable

from . import families
from .families import Tensor
from .presets import named

type Node = dict[str, Any]

JITTER = 1e-6
"""Added to the diagonal of a kernel matrix before it is factorised, relative to the diagonal's mean."""


class _Family(NamedTuple):
    """A kernel class and its constructor's arguments, by what learning does with them."""

    kind: type[cov.BaseCovariance]
    scale: str | None = None
    """Does the work of relevance, so it is learned only to tell the parts of a sum or product apart."""
    learned: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*([self.scale] if self.scale else []), *self.learned, *self.fixed)


_FAMILIES = {
    "Constant": _Family(cov.Constant, "c"),
    "WhiteNoise": _Family(cov.WhiteNoise, "sigma"),
    "Linear": _Family(families.Linear, "variances"),
    "CentredLinear": _Family(cov.Linear, fixed=("c",)),
    "Polynomial": _Family(cov.Polynomial, learned=("offset",), fixed=("c", "d")),
    "SquaredExponential": _Family(cov.ExpQuad, "ls"),
    "Matern": _Family(families.Matern, "ls", fixed=("nu",)),
    "Exponential": _Family(cov.Matern12, "ls"),
    "HalfExponential": _Family(cov.Exponential, "ls"),
    "Matern32": _Family(cov.Matern32, "ls"),
    "Matern52": _Family(cov.Matern52, "ls"),
    "Cosine": _Family(cov.Cosine, "ls"),
    "GammaExponential": _Family(families.GammaExponential, "ls", fixed=("gamma",)),
    "RationalQuadratic": _Family(cov.RatQuad, "ls", learned=("alpha",)),
    "NeuralNetwork": _Family(families.NeuralNetwork, "variances", learned=("bias_variance",)),
    "Periodic": _Family(families.Periodic, "period", learned=("ls",)),
    "RadialPeriodic": _Family(families.RadialPeriodic, "period", learned=("ls",)),
}
_NAME_OF = {family.kind: name for name, family in _FAMILIES.items()} | {cov.Periodic: "Periodic"}
_COMBINATIONS = {"sum": cov.Add, "product": cov.Prod}


@dataclass(frozen=True, eq=False)
class KernelForm:
    """The structure and the numbers of a kernel, from which every inference method rebuilds it.

    Parameters
    ----------
    tree : dict
        Plain data, except that a class which the library does not know is held as the object itself.
    n_features : int
        The kernel's ``input_dim``.

    Examples
    --------
    >>> db.models.kernels.KernelForm.of("K3", 10).parameters
    {'RationalQuadratic.alpha': 0.78}
    """

    tree: Node
    n_features: int

    @classmethod
    def of(cls, kernel: cov.BaseCovariance | str | None, n_features: int) -> Self:
        """Take apart a kernel, the kernel of that name, or the default.

        Parameters
        ----------
        kernel : pm.gp.cov object, str or None
            Its numbers must be fixed, not random variables.
        n_features : int
            The width of the rows that it will see.

        Returns
        -------
        KernelForm

        Examples
        --------
        >>> db.models.kernels.KernelForm.of("squared_exponential", 2).tree
        {'kind': 'SquaredExponential', 'ls': 1.0}
        """
        if kernel is None or isinstance(kernel, str):
            kernel = named("default" if kernel is None else kernel, n_features)
        if not isinstance(kernel, cov.BaseCovariance):
            raise ValueError(f"kernel must be a pm.gp.cov object or a name, not {type(kernel).__name__}.")
        if getattr(kernel, "input_dim", n_features) != n_features:
            raise ValueError(f"The kernel has input_dim={kernel.input_dim}, but X has {n_features} features.")
        return cls(_take_apart(kernel), n_features)

    @cached_property
    def key(self) -> str | None:
        """Text that identifies the kernel, or None if part of it is the user's own code."""
        if any(node["kind"] == "own" for node in _walk(self.tree)):
            return None
        return json.dumps([self.tree, None if self._any_width else self.n_features])

    @cached_property
    def parameters(self) -> dict[str, float]:
        """The positive numbers that are learned beside amplitude and relevance, at their given values."""
        found: dict[str, float] = {}
        for node, argument in self._learned:
            name = f"{node['kind']}.{argument}"
            repeats = sum(known.partition("#")[0] == name for known in found)
            found[f"{name}#{repeats + 1}" if repeats else name] = node[argument]
        return found

    @cached_property
    def length_scale(self) -> float:
        """The longest distance over which a part of the kernel varies, as far as its form shows."""
        lengths = []
        for node in _walk(self.tree):
            if (length := node.get("period", node.get("ls"))) is not None:
                lengths.append(float(np.median(length)))
            elif isinstance(node.get("kernel"), cov.Stationary):
                lengths.append(float(np.median(_numbers(node["kernel"].ls, "ls"))))
        return max(lengths, default=1.0)

    @cached_property
    def variance(self) -> float:
        """The kernel's prior variance at a row one length scale from the origin."""
        return self._evaluate_variance() if self.key is None else _variance(self.key)

    def _evaluate_variance(self) -> float:
        typical_row = np.full((1, self.n_features), self.length_scale / np.sqrt(self.n_features))
        graph = self.kernel()(typical_row, diag=True)
        if rvs_in_graph(graph):
            raise ValueError(
                "The kernel depends on a random variable. Give it numbers: they get priors here."
            )
        return float(graph.eval(mode="FAST_COMPILE")[0])

    @cached_property
    def stationary(self) -> bool:
        """Whether the kernel is known to depend on differences between rows alone."""
        kinds = (_FAMILIES[node["kind"]].kind for node in _walk(self.tree) if node["kind"] in _FAMILIES)
        own = (type(node["kernel"]) for node in _walk(self.tree) if node["kind"] == "own")
        return all(
            issubclass(kind, cov.Stationary | cov.Constant | cov.WhiteNoise) for kind in (*kinds, *own)
        )

    @cached_property
    def sensitivity(self) -> NDArray[np.float64]:
        """Each feature's inverse length scale in the first part of the kernel that uses it, or zero."""
        return _sensitivity(self.tree, self.n_features)

    def kernel(self, parameters: Tensor = None) -> cov.BaseCovariance:
        """Rebuild the kernel.

        Parameters
        ----------
        parameters : array or tensor of shape (n_parameters,), optional
            To stand in place of :attr:`parameters`.

        Returns
        -------
        pm.gp.cov object

        Examples
        --------
        >>> db.models.kernels.KernelForm.of("rational_quadratic", 2).kernel([3.0]).alpha
        3.0
        """
        return self._build(self.tree, self._replacements(parameters), None)

    def covariance(
        self, amplitude: Tensor, relevance: Tensor, parameters: Tensor, columns: Tensor
    ) -> Callable[..., Tensor]:
        """Return ``amplitude^2 k(relevance x, relevance x')``, for rows that hold only the given ``columns``.

        Parameters
        ----------
        amplitude : float or tensor
            Multiplies the latent function.
        relevance : tensor of shape (n_kept,)
            Multiplies each of the columns. The others have a relevance of zero.
        parameters : array or tensor of shape (n_parameters,), or None
            To stand in place of :attr:`parameters`.
        columns : array or tensor of shape (n_kept,)
            Positions among the ``n_features``.

        Returns
        -------
        callable
            It is called like a kernel: ``(X, Xs=None, diag=False)``.

        Examples
        --------
        >>> form = db.models.kernels.KernelForm.of("matern52", 100)
        >>> kernel = form.covariance(3.0, pm.math.ones(2), None, [3, 7])
        >>> kernel(np.zeros((1, 2))).eval(mode="FAST_COMPILE").round(3).tolist()
        [[9.0]]
        """
        width = relevance.type.shape[0] or self.n_features
        kernel = self._build(self.tree, self._replacements(parameters), width if self._any_width else None)

        def scaled(X: Tensor) -> Tensor:
            if self._any_width:
                return X * relevance
            return pt.zeros((X.shape[0], self.n_features))[:, columns].set(X * relevance)

        def function(X: Tensor, Xs: Tensor = None, diag: bool = False) -> Tensor:
            return pt.square(amplitude) * kernel(scaled(X), None if Xs is None else scaled(Xs), diag=diag)

        return function

    @cached_property
    def _any_width(self) -> bool:
        """Whether the kernel treats columns alike and ignores those of zeros, which can be left out."""
        return not any(
            node["kind"] in ("own", "ARD")
            or (node["kind"] in ("CentredLinear", "Polynomial") and node["c"] != 0)
            or any(isinstance(value, list) for name, value in node.items() if name != "parts")
            for node in _walk(self.tree)
        )

    @cached_property
    def _learned(self) -> list[tuple[Node, str]]:
        # The first weight and the first scale stay as given, since amplitude and relevance stand for them.
        weights, scales = count(), count()
        learned = []
        for node in _walk(self.tree):
            if node["kind"] == "weight":
                arguments = ["value"] if next(weights) else []
            elif family := _FAMILIES.get(node["kind"]):
                flat = family.kind in (cov.Constant, cov.WhiteNoise)
                has_scale = family.scale and (node is not self.tree if flat else next(scales))
                arguments = [*([str(family.scale)] if has_scale else []), *family.learned]
            else:
                continue
            learned += [(node, name) for name in arguments if np.ndim(node[name]) == 0 and node[name] > 0]
        return learned

    def _replacements(self, parameters: Tensor) -> dict[tuple[int, str], Tensor]:
        if parameters is None:
            return {}
        return {(id(node), name): parameters[index] for index, (node, name) in enumerate(self._learned)}

    def _build(self, node: Node, replacements: dict[tuple[int, str], Tensor], width: int | None) -> Any:
        def value(name: str) -> Tensor:
            # PyTensor would store a Python float such as 67.0 in single precision.
            return replacements.get((id(node), name), np.asarray(node[name], dtype=np.float64)[()])

        kind = node["kind"]
        parts = [self._build(part, replacements, width) for part in node.get("parts", ())]
        if kind == "own":
            return node["kernel"]
        if kind == "weight":
            return value("value")
        if kind in _COMBINATIONS:
            return _COMBINATIONS[kind](parts) if width is None else _Combined(kind, parts)
        if kind == "ARD":
            return families.ARD(parts[0], value("relevance"))
        family = _FAMILIES[kind]
        arguments = {name: value(name) for name in family.arguments}
        if not issubclass(family.kind, cov.Covariance):
            return family.kind(**arguments)
        kernel = family.kind(width or self.n_features, active_dims=node.get("active_dims"), **arguments)
        if width is not None:
            kernel.active_dims = slice(None)
        return kernel


class _Combined(cov.BaseCovariance):
    """A sum or product that, unlike PyMC's, does not need to know how many columns there are."""

    def __init__(self, kind: str, parts: list[Any]) -> None:
        self.operation = pt.add if kind == "sum" else pt.mul
        self.parts = parts

    def __call__(self, X: Tensor, Xs: Tensor = None, diag: bool = False) -> Tensor:
        return self.operation(*(part(X, Xs, diag) if callable(part) else part for part in self.parts))


@lru_cache(maxsize=32)
def _variance(key: str) -> float:
    """Remember a kernel's variance, since evaluating a graph takes longer than a small fold's search."""
    tree, width = json.loads(key)
    return KernelForm(tree, width or 1)._evaluate_variance()


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for part in node.get("parts", ()):
        yield from _walk(part)


def _sensitivity(node: Node, n_features: int) -> NDArray[np.float64]:
    result = np.zeros(n_features)
    for part in node.get("parts", ()):
        result = np.where(result > 0, result, _sensitivity(part, n_features))
    if "parts" in node or node["kind"] in ("weight", "Constant", "WhiteNoise"):
        return result * np.abs(node.get("relevance", 1.0))
    columns = getattr(node.get("kernel"), "active_dims", node.get("active_dims", slice(None)))
    result[columns] = np.sqrt(node.get("variances", 1.0)) / node.get("ls", 1.0)
    return result


def _take_apart(kernel: Any) -> Node:
    if not isinstance(kernel, cov.BaseCovariance):
        if np.ndim(weight := _numbers(kernel, "weight")) > 0:
            raise ValueError("A kernel that is combined with an array cannot be evaluated at new rows.")
        return {"kind": "weight", "value": weight}
    for kind, combination in _COMBINATIONS.items():
        if type(kernel) is combination:
            return {"kind": kind, "parts": [_take_apart(part) for part in kernel._factor_list]}
    if type(kernel) is families.ARD:
        relevance = _numbers(kernel.relevance, "relevance")
        return {"kind": "ARD", "relevance": relevance, "parts": [_take_apart(kernel.kernel)]}
    if type(kernel) not in _NAME_OF:
        for method in ("full", "diag"):
            if getattr(type(kernel), method) is getattr(cov.BaseCovariance, method) and not isinstance(
                kernel, cov.Combination
            ):
                raise ValueError(f"The kernel {type(kernel).__name__} must define both full and diag.")
        return {"kind": "own", "kernel": kernel}

    name = _NAME_OF[type(kernel)]
    node = {argument: _numbers(getattr(kernel, argument), argument) for argument in _FAMILIES[name].arguments}
    n_dims = getattr(kernel, "n_dims", 1)
    for argument, numbers in node.items():
        if np.shape(numbers) not in ((), (1,), (n_dims,)):
            raise ValueError(f"{name}'s {argument} has shape {np.shape(numbers)}, for {n_dims} features.")
        if argument in ("ls", "period", "alpha") and np.min(numbers) <= 0:
            raise ValueError(f"{name}'s {argument} must be positive, not {np.min(numbers)}.")
        if argument == "variances" and np.min(numbers) < 0:
            raise ValueError(f"{name}'s variances cannot be negative, but one is {np.min(numbers)}.")
        if argument == "d" and (np.mod(numbers, 1).any() or np.min(numbers) < 0):
            raise ValueError(f"{name}'s degree d must be a whole number, not {numbers}.")
    if isinstance(kernel, cov.Covariance) and list(kernel.active_dims) != list(range(kernel.input_dim)):
        node["active_dims"] = kernel.active_dims.tolist()
    return {"kind": name, **node}


def _numbers(value: Any, name: str) -> Any:
    if isinstance(value, Variable):
        if rvs_in_graph(value):
            raise ValueError(
                f"The kernel's {name} is a random variable. Give a number: it gets a prior here."
            )
        value = value.data if hasattr(value, "data") else value.eval(mode="FAST_COMPILE")
    numbers: NDArray[np.float64] = np.asarray(value, dtype=np.float64)
    if np.isnan(numbers).any():
        raise ValueError(f"The kernel's {name} is NaN.")
    return numbers.tolist()
