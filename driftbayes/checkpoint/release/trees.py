"""The attributes that version 0.1.0 pickled, as the tree of format 1 that it would have saved.

Each function returns that tree, or None for an unfitted estimator, and the attributes that it does not cover.
A kernel of the user's own stays in the tree, since a pickle may hold code.
"""

from typing import Any

import numpy as np

from ..archive import Tree
from .names import NAMED_TUPLES, Record

type Split = tuple[Tree | None, dict[str, Any]]


def plain(value: Any) -> Any:
    """Turn records, and the library's objects that live on, into dictionaries, and tuples into lists."""
    if isinstance(value, tuple) and type(value).__name__ in NAMED_TUPLES:
        return plain(dict(zip(NAMED_TUPLES[type(value).__name__].split(), value, strict=False)))
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if type(value).__module__.startswith("driftbayes."):
        return plain(attributes_of(value))
    return value


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes that were pickled, whether or not the object's class still exists."""
    return value.state if isinstance(value, Record) else vars(value)


def stream_classifier(attributes: dict[str, Any]) -> Split:
    """Split a ``DriftClassifier`` or a ``KalmanParticleClassifier``."""
    if "_steps" not in attributes:
        return None, attributes
    others = dict(attributes)
    del others["classes_"]
    records = others.pop("_records")
    tree = {
        "seed": others.pop("_seed"),
        "classes": others.pop("_classes"),
        "features": others.pop("n_features_in_"),
        "feature_names": _feature_names(others),
        "steps": plain(others.pop("_steps")),
        "history": {
            name: {
                "values": np.concatenate([np.ravel(record[name]) for record in records]),
                "shapes": np.array([np.shape(record[name]) for record in records], dtype=np.int64),
            }
            for name in records[0]
        },
    }
    return tree | {"parameters": _parameters(others)}, others


def drift_gp_classifier(attributes: dict[str, Any]) -> Split:
    """Split a ``DriftGPClassifier``."""
    tree, others = stream_classifier(attributes)
    if tree is not None:
        form, drift, learn_kernel = others.pop("_prior").args
        tree["prior"] = _kernel(form, others) | {"drift": drift, "learn_kernel": learn_kernel}
    return tree, others


def gp_classifier(attributes: dict[str, Any]) -> Split:
    """Split a ``GPClassifier``."""
    if "_fit" not in attributes:
        return None, attributes
    others = dict(attributes)
    for derived in ("n_features_in_", "relevance_", "log_marginal_likelihood_"):
        del others[derived]
    tree = _kernel(others.pop("_form"), others) | {
        "classes": others.pop("classes_").tolist(),
        "feature_names": _feature_names(others),
        "fit": plain(others.pop("_fit")),
    }
    return tree | {"params": _parameters(others)}, others


def _kernel(form: Any, attributes: dict[str, Any]) -> Tree:
    is_object = not isinstance(attributes["kernel"], str | None)
    return {"kernel": attributes_of(form)["tree"], "kernel_is_object": is_object, "kernel_probe": None}


def _feature_names(attributes: dict[str, Any]) -> list[str] | None:
    names = attributes.pop("feature_names_in_", None)
    return None if names is None else names.tolist()


def _parameters(attributes: dict[str, Any]) -> Tree:
    return {name: value for name, value in attributes.items() if not name.startswith("_")}
