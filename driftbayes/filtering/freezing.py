"""A PyMC model as bytes, which later changes to it cannot reach and another process can open."""

import sys

import cloudpickle
import pymc as pm
from pymc.distributions.distribution import _support_point
from pymc.logprob.abstract import _icdf, _logcdf, _logprob
from pytensor.graph.traversal import ancestors

_DISPATCHERS = _logprob, _logcdf, _icdf, _support_point


def freeze(model: pm.Model) -> bytes:
    """Pickle a model with the densities of its ``CustomDist``s, which PyMC keeps outside it."""
    kinds = {type(x.owner.op) for x in ancestors([*model.basic_RVs, *model.potentials]) if x.owner}
    made = [
        kind for kind in kinds if getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind
    ]
    methods = [{kind: one.registry[kind] for kind in made if kind in one.registry} for one in _DISPATCHERS]
    return cloudpickle.dumps((model, methods))


def thaw(frozen: bytes) -> pm.Model:
    """Undo :func:`freeze`. Like any pickle, it may run code."""
    model, methods = cloudpickle.loads(frozen)
    for dispatcher, own in zip(_DISPATCHERS, methods, strict=True):
        for kind in own.keys() - dispatcher.registry.keys():
            dispatcher.register(kind, own[kind])
    return model
