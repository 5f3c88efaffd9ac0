"""The schema of a ``GPClassifier``, and its migrations."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from driftbayes.estimators.gp import _Fitted
from driftbayes.estimators.inputs import Scaling, class_array
from driftbayes.inference import gp
from driftbayes.models import kernels

from . import kernel
from .archive import Tree
from .estimator import COLUMN_ATTRIBUTES, construct, read_columns, write_class_weight, write_columns
from .fields import BOOL, FLOAT, INT, TEXT, Array, ByName, Many, Maybe, Sizes, Struct, codes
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
_POSTERIOR = Struct(
    gp.Posterior,
    points=Array("point", "kept"),
    point_rows=codes(None),
    hyperparameters=Many(_HYPERPARAMETERS, into=list),
    weights=Array("draw", "point", "class", dtype=np.float32),
    noise=Array("draw", "class", dtype=np.float32),
    n_chains=INT,
    jitter=FLOAT,
    one_vs_rest=BOOL,
)
_SCORE = Struct(gp.Score, accuracy=FLOAT, log_loss=FLOAT, rows=INT)


class _Form:
    """A member's kernel. The user's own is stored once, apart from the members, and is None here."""

    def __init__(self, users: kernels.KernelForm) -> None:
        self._users = users

    def write(self, value: kernels.KernelForm) -> Tree | None:
        return None if value is self._users else {"tree": value.tree, "width": value.n_features}

    def read(self, stored: Any, sizes: Sizes) -> kernels.KernelForm:
        return (
            self._users
            if stored is None
            else kernels.KernelForm(stored["tree"], INT.read(stored["width"], {}))
        )


def _fit_of(form: kernels.KernelForm) -> Struct:
    projection = Struct(kernels.Projection, centre=Array("feature"), loadings=Array("feature", "component"))
    ranks = Struct(kernels.Ranks, knots=Array("feature", "knot"), scores=Array("feature", "knot"))
    member = Struct(
        gp.Member,
        name=TEXT,
        prior=Struct(
            gp.Prior,
            form=_Form(form),
            hyperparameters=_HYPERPARAMETERS,
            projection=Maybe(projection),
            ranks=Maybe(ranks),
        ),
        posterior=_POSTERIOR,
        log_evidence=FLOAT,
        relevance=Array("feature"),
        exponent=FLOAT,
        weight=FLOAT,
        sample_stats=ByName(Array("chain", "draw", dtype=None)),
    )
    return Struct(
        _Fitted,
        scaling=Struct(Scaling, centre=Array("feature"), scale=Array("feature")),
        standardize=BOOL,
        fill=Array("feature"),
        rows=codes("row"),
        options=Struct(
            gp.Options, default=BOOL, ard=BOOL, learn_kernel=BOOL, sample=BOOL, n_inducing=Maybe(INT)
        ),
        pool=Struct(
            gp.Pool,
            members=Many(member),
            offsets=Array("class"),
            X=Array("row", "feature"),
            labels=Struct(
                gp.Labels, codes=codes("row"), n_classes=INT, one_vs_rest=BOOL, weights=Maybe(Array("row"))
            ),
            validation=Maybe(
                Struct(gp.Validation, members=ByName(_SCORE), pooled=_SCORE, majority=_SCORE, lead=FLOAT)
            ),
        ),
    )


def write(classifier: Any, with_code: bool) -> Tree:
    check_is_fitted(classifier)
    saved = kernel.write(classifier.kernel, classifier._form, partial(_probe, classifier), with_code)
    parameters = classifier.get_params(deep=False)
    if saved["is_object"]:
        parameters["kernel"] = None
    if not isinstance(classifier.random_state, Integral | None):
        parameters["random_state"] = None
    write_class_weight(parameters, classifier.classes_.tolist())
    return {
        "parameters": parameters,
        "kernel": saved,
        "classes": classifier.classes_.tolist(),
        "columns": write_columns(classifier),
        "fit": _fit_of(classifier._form).write(classifier._fit),
    }


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    parameters, width = tree["parameters"], len(tree["fit"]["fill"])
    classifier = construct(cls, parameters)
    classifier._form = form = kernel.read_form(tree["kernel"], width, code)
    for member in tree["fit"]["pool"]["members"]:
        if "relevance" not in member:  # format 1 left it to be worked out from the kernel
            draws = Many(_HYPERPARAMETERS).read(member["posterior"]["hyperparameters"], {})
            member["relevance"] = gp.kept_relevance(form, draws)
    classifier._fit = _fit_of(form).read(tree["fit"])
    fitted = classifier._fit.pool.members[0].prior.hyperparameters
    kernel.check(tree["kernel"], len(form.parameters) == len(fitted.parameters), partial(_probe, classifier))
    if tree["kernel"]["is_object"]:
        classifier.kernel = code.get("kernel") or form.kernel()
    classifier.classes_ = class_array(tree["classes"])
    read_columns(classifier, tree, width)
    classifier._summarise()
    return classifier


def migrate(tree: Tree, version: int) -> Tree:
    if version < 2:
        tree["parameters"] = tree.pop("params") | {"class_weight": None}
        tree["kernel"] = kernel.from_format_1(tree)
        _as_pool_of_one(tree["fit"], tree["parameters"])
    if version < 3:
        for member in tree["fit"]["pool"]["members"]:
            member["prior"]["ranks"] = None
    return tree


def _as_pool_of_one(fit: Tree, parameters: Tree) -> None:
    """Format 1 held a single GP, with no weights and no cross-validation."""
    fit["options"] = options = {
        "default": False,
        "ard": fit.pop("ard"),
        "learn_kernel": fit.pop("learn_kernel"),
        "sample": parameters["inference"] != "laplace",
        "n_inducing": parameters["n_inducing"],
    }
    member = {name: fit.pop(name) for name in ("posterior", "log_evidence", "sample_stats")} | {
        "name": gp.Options(**options).name,
        "prior": {"form": None, "hyperparameters": fit.pop("hyperparameters"), "projection": None},
        "exponent": 1.0,
        "weight": 1.0,
    }
    labels = fit.pop("labels") | {"weights": None}
    fit["pool"] = {
        "members": [member],
        "offsets": np.zeros(labels["n_classes"]),
        "X": fit.pop("X"),
        "labels": labels,
        "validation": None,
    }


def _probe(classifier: Any) -> Any:
    """Return a corner of the kernel matrix. A kernel of the user's own is the only member."""
    member = classifier._fit.pool.members[0]
    return member.prior.covariance(member.prior.hyperparameters, member.posterior.points[:8])
