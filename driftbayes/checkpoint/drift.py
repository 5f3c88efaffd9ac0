"""The schema of a ``DriftClassifier``, and its migrations."""

from typing import Any

import numpy as np

from driftbayes import models
from driftbayes.estimators.drift import DriftState
from driftbayes.inference import accounts, mixture

from . import stream
from .archive import Tree
from .fields import BOOL, FLOAT, INT, TEXT, Array, ByName, Many, Maybe, Named, Struct, codes
from .release import trees

ATTRIBUTES = stream.ATTRIBUTES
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
_POOL = Struct(
    accounts.Pool,
    time=FLOAT,
    memory=Struct(
        accounts.Memory,
        x=Array("row", "feature"),
        label=codes("row"),
        batch=codes("row"),
        time=Array("batch"),
        centre=Array("batch", "feature"),
        scale=Array("batch", "feature"),
    ),
    boundaries=ByName(
        Struct(
            accounts.Boundary,
            centre=Array("feature"),
            reach=Array("feature"),
            column_weights=Array("metric", "feature"),
            whitening=Array("feature", "feature"),
            coefficients=Array("row", "class"),
        )
    ),
    filters=ByName(_HYPOTHESIS),
    recent=Array("row", "feature"),
    alignment=Struct(
        accounts.Alignment,
        frame=_FRAME,
        rebalanced=_FRAME,
        rebalanced_shares=Array("class"),
        shares=Array("class"),
        settled=Maybe(_HYPOTHESIS),
    ),
    scores=Struct(
        accounts.Scores, distance=ByName(FLOAT), rows=FLOAT, log_likelihood=ByName(FLOAT), labels=FLOAT
    ),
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
_STEPS = stream.steps_of(Struct(DriftState, follower=_FOLLOWER, watch=Maybe(_WATCH)))


def write(classifier: Any, with_code: bool) -> Tree:
    tree = stream.write(classifier, _STEPS)
    for name in {"components", "features"} & tree["parameters"].keys():
        tree["parameters"][name] = np.asarray(tree["parameters"][name], dtype=object).tolist()
    return tree


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    return stream.read(cls, tree, code, _STEPS)


def migrate(tree: Tree, version: int) -> Tree:
    if version < 2:
        for step in tree["steps"]:
            _name_covariances(step["state"]["tracker"])
            step["state"]["follower"] = _follower(step["state"].pop("tracker"))
        stream.from_format_1(tree)
        weights = {f"weight_{name}": np.nan for name in accounts.constants.ACCOUNTS}
        stream.add_history(tree, doubted=tree["history"]["rigid"]["values"], **weights)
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
