"""The schema of a ``KalmanParticleClassifier``, and its migrations."""

from typing import Any

from driftbayes.inference import kalman_particle

from . import stream
from .archive import Tree
from .fields import BOOL, FLOAT, INT, Array, Struct
from .release import trees

ATTRIBUTES = stream.ATTRIBUTES
from_release = trees.stream_classifier

_STEPS = stream.steps_of(
    Struct(
        kalman_particle.Tracks,
        settings=Struct(
            kalman_particle.KalmanSettings,
            mean_walk=FLOAT,
            variance_walk=FLOAT,
            relative=BOOL,
            particles=INT,
            initial_variance=FLOAT,
            resample_threshold=FLOAT,
        ),
        key=INT,
        centre=Array("feature"),
        scale=Array("feature"),
        labelled=Array("class"),
        mean=Array("class", "feature"),
        mean_variance=Array("class", "feature"),
        walk_variance=Array("class", "feature"),
        variance=Array("class", "feature"),
        unpaired=Array("class", "feature"),
        log_variances=Array("class", "feature", "particle"),
        log_weights=Array("class", "feature", "particle"),
    )
)


def write(classifier: Any, with_code: bool) -> Tree:
    return stream.write(classifier, _STEPS)


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    return stream.read(cls, tree, code, _STEPS)


def migrate(tree: Tree, version: int) -> Tree:
    if version < 2:
        stream.from_format_1(tree)
    if version < 3:
        stream.from_format_2(tree)
    return tree
