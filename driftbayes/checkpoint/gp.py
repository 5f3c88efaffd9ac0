"""The schema of a ``GPClassifier``, and its migrations."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from driftbayes.estimators.gp import _Fit
from driftbayes.estimators.inputs import Scaling, class_array
from driftbayes.inference import gp

from . import kernel
from .archive import Tree
from .estimator import COLUMN_ATTRIBUTES, construct, read_columns, write_columns
from .fields import BOOL, FLOAT, INT, Array, ByName, Many, Struct, codes
from .release import trees

ATTRIBUTES = (
    "_fit",
    "_form",
    "classes_",
    *COLUMN_ATTRIBUTES,
    "relevance_",
    "log_marginal_likelihood_",
)
from_release = trees.gp_classifier

_HYPERPARAMETERS = Struct(
    gp.Hyperparameters,
    columns=codes("kept"),
    relevance=Array("kept"),
    typical_relevance=FLOAT,
    amplitude=FLOAT,
    parameters=Array("parameter"),
)
_FIT = Struct(
    _Fit,
    scaling=Struct(Scaling, centre=Array("feature"), scale=Array("feature")),
    standardize=BOOL,
    fill=Array("feature"),
    X=Array("row", "feature"),
    rows=codes("row"),
    labels=Struct(gp.Labels, codes=codes("row"), n_classes=INT, one_vs_rest=BOOL),
    ard=BOOL,
    learn_kernel=BOOL,
    hyperparameters=_HYPERPARAMETERS,
    posterior=Struct(
        gp.Posterior,
        points=Array("point", "kept"),
        point_rows=codes(None),
        hyperparameters=Many(_HYPERPARAMETERS, into=list),
        weights=Array("draw", "point", "class", dtype=np.float32),
        noise=Array("draw", "class", dtype=np.float32),
        n_chains=INT,
        jitter=FLOAT,
        one_vs_rest=BOOL,
    ),
    log_evidence=FLOAT,
    sample_stats=ByName(Array("chain", "draw", dtype=None)),
)


def write(classifier: Any, with_code: bool) -> Tree:
    check_is_fitted(classifier)
    saved = kernel.write(classifier.kernel, classifier._form, partial(_probe, classifier), with_code)
    parameters = classifier.get_params(deep=False)
    if saved["is_object"]:
        parameters["kernel"] = None
    if not isinstance(classifier.random_state, Integral | None):
        parameters["random_state"] = None
    return {
        "parameters": parameters,
        "kernel": saved,
        "classes": classifier.classes_.tolist(),
        "columns": write_columns(classifier),
        "fit": _FIT.write(classifier._fit),
    }


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    classifier = construct(cls, tree["parameters"])
    classifier._fit = fit = _FIT.read(tree["fit"])
    classifier._form = form = kernel.read_form(tree["kernel"], fit.X.shape[1], code)
    same_parameters = len(form.parameters) == len(fit.hyperparameters.parameters)
    kernel.check(tree["kernel"], same_parameters, partial(_probe, classifier))
    if tree["kernel"]["is_object"]:
        classifier.kernel = code.get("kernel") or form.kernel()
    classifier.classes_ = class_array(tree["classes"])
    read_columns(classifier, tree, fit.X.shape[1])
    classifier._summarise()
    return classifier


def migrate(tree: Tree, version: int) -> Tree:
    if version < 2:
        tree["parameters"] = tree.pop("params")
        tree["kernel"] = kernel.from_format_1(tree)
    return tree


def _probe(classifier: Any) -> Any:
    """Return a corner of the kernel matrix."""
    fit = classifier._fit
    return gp.Covariance.of(classifier._form)(fit.hyperparameters, fit.posterior.points[:8])
