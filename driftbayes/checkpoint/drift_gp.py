"""The schema of a ``DriftGPClassifier``, and its migrations."""

from functools import partial
from typing import Any

from driftbayes.inference import gp

from . import kernel, stream
from .archive import Tree
from .fields import INT, Array, Many, Struct, codes
from .release import trees

ATTRIBUTES = (*stream.ATTRIBUTES, "_prior")
from_release = trees.drift_gp_classifier

_STEPS = stream.steps_of(
    Struct(
        gp.online.GPState,
        settings=Struct(
            gp.online.GPSettings,
            particles=INT,
            n_inducing=INT,
            seed=INT,
            centre=Array("feature"),
            scale=Array("feature"),
        ),
        step=INT,
        classes=INT,
        recent=Struct(gp.online.inducing.Recent, rows=Array("row", "feature"), weights=Array("row")),
        points=Array("point", "feature"),
        scores=Array("particle", "hyperparameter"),
        family=codes("particle"),
        beliefs=Many(
            Struct(
                gp.online.belief.Belief, mean=Array(None, "value"), covariance=Array(None, "value", "value")
            )
        ),
    )
)


def write(classifier: Any, with_code: bool) -> Tree:
    tree, prior = stream.write(classifier, _STEPS), classifier._prior
    tree["kernel"] = kernel.write(classifier.kernel, prior.form, partial(_probe, classifier), with_code)
    tree["prior"] = {"drift": prior.drift, "learn_kernel": prior.learn_kernel}
    if tree["kernel"]["is_object"]:
        tree["parameters"]["kernel"] = None
    return tree


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    form = kernel.read_form(tree["kernel"], tree["features"], code)
    classifier = stream.read(cls, tree, {}, _STEPS)
    classifier._prior = gp.online.Prior.of(form, tree["prior"]["drift"], tree["prior"]["learn_kernel"])
    same_scores = len(classifier._prior.is_rate) == classifier._steps[-1].state.scores.shape[1]
    kernel.check(tree["kernel"], same_scores, partial(_probe, classifier))
    if tree["kernel"]["is_object"]:
        classifier.kernel = form.kernel()
    return classifier


def migrate(tree: Tree, version: int) -> Tree:
    if version < 2:
        tree["kernel"] = kernel.from_format_1(tree["prior"])
        stream.from_format_1(tree)
    if version < 3:
        stream.from_format_2(tree)
    return tree


def _probe(classifier: Any) -> Any:
    """Return a corner of the first particle's kernel matrix."""
    prior, state = classifier._prior, classifier._steps[-1].state
    return prior.kernel(prior.decode(state.scores), 0).among(state.points[:4])
