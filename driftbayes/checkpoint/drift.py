"""The schema of a ``DriftClassifier``, and its migrations."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import clone

from driftbayes import models
from driftbayes.estimators.drift import DriftState
from driftbayes.inference import accounts, mixture

from . import drift_pools, stream
from .archive import CheckpointError, Tree
from .estimator import write_class_weight
from .fields import BOOL, FLOAT, INT, TEXT, Array, ByName, Many, Maybe, Named, Sizes, Struct, codes
from .release import trees

ATTRIBUTES = (*stream.ATTRIBUTES, "_template")
from_release = trees.stream_classifier

_DRIFT_SCALES = ("mean_drift", "velocity_drift", "variance_drift", "share_drift", "common_drift")
_SHAPE = Struct(mixture.moments.Shape, covariance=Named(models.COVARIANCES), tail_df=FLOAT, ridge=FLOAT)
_HYPOTHESIS = Struct(
    mixture.hypothesis.Hypothesis,
    shape=_SHAPE,
    dynamics=Struct(mixture.moments.Dynamics, **dict.fromkeys(_DRIFT_SCALES, FLOAT)),
    moments=Struct(
        mixture.moments.Moments,
        owner=codes("component"),
        weight=Array("component"),
        weight_rows=FLOAT,
        motion=Array("motion", "feature"),
        spread=Array("motion", "motion"),
        unit=Array("feature", "feature"),
        covariance=Array("component", "feature", "feature"),
        covariance_rows=Array("component"),
    ),
    log_weight=FLOAT,
)
_TRACKER = Struct(
    mixture.TrackerState,
    seed=INT,
    step=INT,
    pins=Struct(
        mixture.Pins,
        covariance=Maybe(TEXT),
        components=Maybe(Many(INT)),
        tail_df=Maybe(FLOAT),
        **dict.fromkeys(_DRIFT_SCALES, Maybe(FLOAT)),
        cautious=Maybe(BOOL),
    ),
    view=Struct(
        mixture.View,
        columns=codes("feature"),
        centre=Array("feature"),
        scale=Array("feature"),
        grain=Array("feature"),
    ),
    shapes=Many(_SHAPE),
    hypotheses=Many(_HYPOTHESIS),
    doubted=BOOL,
    rigid=BOOL,
    trusted=Maybe(_HYPOTHESIS),
)
_FRAME = Struct(accounts.Frame, centre=Array("feature"), scale=Array("feature"))
_MEMORY = Struct(
    accounts.Memory,
    x=Array("row", "feature"),
    label=codes("row"),
    worth=Array("row"),
    batch=codes("row"),
    time=Array("batch"),
    centre=Array("batch", "feature"),
    scale=Array("batch", "feature"),
)
_CAUTION = Struct(accounts.Caution, exponent=FLOAT, shares=Array(None))
_LEARNERS = Struct(accounts.Learners, units=_FRAME, memory=_MEMORY, key=INT, least=INT)


class _AsItIs:
    """A value that is plain data already, or that is stored apart from the steps."""

    def write(self, value: Any) -> Any:
        return value

    def read(self, stored: Any, sizes: Sizes) -> Any:
        return stored


_POOL = Struct(
    accounts.Pool,
    time=FLOAT,
    recent=Array("row", "feature"),
    memory=_MEMORY,
    frame=_FRAME,
    boundaries=ByName(
        Struct(
            accounts.Boundary,
            rows=Array("row", "feature"),
            centre=Array("feature"),
            reach=Array("feature"),
            column_weights=Array("metric", "feature"),
            whitening=Array("feature", "feature"),
            coefficients=Array("row", "class"),
        )
    ),
    readings=ByName(
        Struct(
            accounts.Reading,
            boundary=TEXT,
            frame=_FRAME,
            ratios=Array("class"),
            forecast_ratios=Maybe(Array("class")),
        )
    ),
    settled=Maybe(_HYPOTHESIS),
    filters=ByName(_HYPOTHESIS),
    learners=_AsItIs(),
    learners_frame=_FRAME,
    with_estimator=BOOL,
    scores=Struct(
        accounts.Scores,
        held_out=ByName(FLOAT),
        caution=_CAUTION,
        distance=ByName(FLOAT),
        rows=FLOAT,
        likelihood=ByName(Array("label")),
        worth=Array("label"),
        by_exponent=ByName(Array("exponent")),
    ),
    blend=Struct(
        accounts.Blend, weights=ByName(FLOAT), exponents=ByName(FLOAT), hedge=FLOAT, caution=_CAUTION
    ),
    strangeness=Struct(accounts.Strangeness, share=FLOAT, columns=codes(None), too_many=BOOL),
)
_FOLLOWER = Struct(accounts.Follower, tracker=_TRACKER, pool=Maybe(_POOL), committee=Many(_HYPOTHESIS))
_WATCH = Struct(
    mixture.features.Watch,
    most=INT,
    score=Array("feature"),
    freedom=FLOAT,
    X=Array("row", "feature"),
    labels=codes("row"),
    patience=INT,
    waited=INT,
)
_STEPS = stream.steps_of(Struct(DriftState, follower=_FOLLOWER, watch=Maybe(_WATCH), classes=_AsItIs()))


def write(classifier: Any, with_code: bool) -> Tree:
    tree = stream.write(classifier, _STEPS)
    parameters, template = tree["parameters"], classifier._template
    for name in {"components", "features"} & parameters.keys():
        parameters[name] = np.asarray(parameters[name], dtype=object).tolist()
    write_class_weight(parameters, classifier._classes)
    parameters["estimator"] = None
    tree["estimator"] = None if template is None else _description(template)
    if with_code:
        tree["estimator_itself"] = template
    # Steps with no labels between them share their learners, whose rows may be many.
    pools = drift_pools.of(tree)
    distinct = {id(pool["learners"]): pool["learners"] for pool in pools}
    tree["learners"] = Many(_LEARNERS).write(distinct.values())
    for pool in pools:
        pool["learners"] = list(distinct).index(id(pool["learners"]))
    return tree


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    estimator = tree.get("estimator_itself")
    if (saved := tree["estimator"]) is not None and estimator is None:
        estimator = code.pop("estimator", None)
        if estimator is None:
            raise CheckpointError(
                f"This classifier was given a {saved['class']} of your own, and a checkpoint holds no code. "
                "Pass it again: load(path, estimator=...)."
            )
        given = _description(estimator)
        arguments = given["arguments"].keys() & saved["arguments"].keys()
        differing = sorted(name for name in arguments if given["arguments"][name] != saved["arguments"][name])
        if given["class"] != saved["class"] or differing:
            then = ", ".join(f"{name}={saved['arguments'][name]}" for name in differing)
            raise CheckpointError(
                f"This is not the estimator that was saved, which was {saved['class']}({then})."
            )
    learners = Many(_LEARNERS).read(tree["learners"], {})
    for pool in drift_pools.of(tree):
        pool["learners"] = learners[pool["learners"]]
    classifier = stream.read(cls, tree, code, _STEPS)
    classifier.estimator = estimator
    classifier._template = None if estimator is None else clone(estimator)
    return classifier


def _description(estimator: Any) -> Tree:
    """Return what tells one estimator from another: its class, and those arguments that are plain values."""
    arguments = {
        name: repr(value)
        for name, value in estimator.get_params().items()
        if isinstance(value, str | Real | None)
    }
    return {"class": type(estimator).__name__, "arguments": arguments}


def migrate(tree: Tree, version: int) -> Tree:
    if version < 2:
        for step in tree["steps"]:
            _name_covariances(step["state"]["tracker"])
            step["state"]["follower"] = _follower(step["state"].pop("tracker"))
        stream.from_format_1(tree)
        weights = {f"weight_{name}": np.nan for name in drift_pools.PRIORS}
        stream.add_history(tree, doubted=tree["history"]["rigid"]["values"], **weights)
    if version < 3:
        stream.from_format_2(tree)
        drift_pools.from_format_2(tree)
    return tree


def _follower(tracker: Tree) -> Tree:
    """In format 1 a committee of hypotheses answered. It still does until the next batch.

    Where that was a fallback, the next batch builds a pool from the classes as its first member had them.
    """
    holding, rigid, hypotheses = tracker["holding"], tracker["rigid"], tracker["hypotheses"]
    voters = hypotheses if rigid else [one for one in hypotheses[:3] if one["log_weight"] > -3]
    tracker |= {"doubted": rigid, "trusted": holding[0] if holding else None}
    if rigid:
        tracker["shapes"] = []
    return {"tracker": tracker, "pool": None, "committee": holding or voters}


def _name_covariances(tracker: Tree) -> None:
    """Format 1 stored a covariance structure as its position in this list."""
    names = ("spherical", "diagonal", "pooled", "full")
    for shape in (*tracker["shapes"], *(one["shape"] for one in tracker["hypotheses"] + tracker["holding"])):
        shape["covariance"] = names[shape["covariance"]]
