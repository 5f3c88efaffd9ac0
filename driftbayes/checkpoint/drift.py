"""The schema of a ``DriftClassifier``, and its migrations."""

from typing import Any

import numpy as np

from driftbayes import models
from driftbayes.estimators.drift import DriftState
from driftbayes.inference import mixture

from . import stream
from .archive import Tree
from .fields import BOOL, FLOAT, INT, TEXT, Array, Many, Maybe, Named, Struct, codes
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
    rigid=BOOL,
    holding=Many(_HYPOTHESIS),
    calm=INT,
)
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
_STEPS = stream.steps_of(Struct(DriftState, tracker=_TRACKER, watch=Maybe(_WATCH)))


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
    return tree


def _name_covariances(tracker: Tree) -> None:
    """Format 1 stored a covariance structure as its position in this list."""
    names = ("spherical", "diagonal", "pooled", "full")
    for shape in (*tracker["shapes"], *(one["shape"] for one in tracker["hypotheses"] + tracker["holding"])):
        shape["covariance"] = names[shape["covariance"]]
