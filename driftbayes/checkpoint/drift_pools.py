"""The pools of a ``DriftClassifier`` of format 2, in the form of format 3.

Format 2 stored scores, and left the weights to a rule. Here that rule is applied for the last time, so a
state answers as it did until its next batch. Its forests then start from the 600 labelled rows that it had
kept.
"""

import numpy as np
from scipy.special import softmax

from . import stream
from .archive import Tree

PRIORS = {
    "tracker": 0.5,
    "wandering": 1.5,
    "travelling": 1.5,
    "settled": 0.0,
    "shifted": 0.0,
    "rescaled": 0.0,
    "rebalanced": 0.0,
    "shares": 2.0,
    "still": 1.0,
    "boundary": 0.0,
}
"""The accounts of format 2, and their log prior weights."""
_NO_CAUTION = {"exponent": 1.0, "shares": np.empty(0)}


def of(tree: Tree) -> list[Tree]:
    """Return the pools of a tree's steps."""
    pools = (step["state"]["follower"]["pool"] for step in tree["steps"] + tree["static"])
    return [pool for pool in pools if pool is not None]


def from_format_2(tree: Tree) -> None:
    """Rewrite the states and the history."""
    tree |= {"estimator": None, "learners": []}
    categorical = len(tree["columns"]["categories"]) if "columns" in tree else 0
    if categorical:
        tree["columns"]["late"] = []
    for step in tree["steps"] + tree["static"]:
        step["X"] = np.pad(step["X"], ((0, 0), (0, categorical)))
        step["state"]["classes"] = [tree["classes"][slot] for slot in step["slots"]]
        follower = step["state"]["follower"]
        if (pool := follower["pool"]) is not None:
            pool["blend"] = {
                "weights": _weights(follower["tracker"], pool),
                "exponents": {},
                "hedge": 0.01,
                "caution": _NO_CAUTION,
            }
            _add_readings(pool)
            tree["learners"].append(_add_learners(pool, follower["tracker"], step["X"].shape[1]))
            pool["learners"] = len(tree["learners"]) - 1
    history = tree["history"]
    moved = sum(history.pop(f"weight_{name}")["values"] for name in ("shifted", "rescaled", "rebalanced"))
    added = {f"weight_{name}": 0 * moved for name in ("forest", "rescaled_forest", "estimator")}
    stream.add_history(
        tree, weight_rescaled=moved, **added, strange=np.nan, unlike=False, disagreement=np.nan
    )
    stream.add_empty_history(tree, unlike_columns=np.int64)


def _weights(tracker: Tree, pool: Tree) -> dict[str, float]:
    pins, memory, scores = tracker["pins"], pool["memory"], pool["scores"]
    bars = [
        (not tracker["shapes"], {"tracker"}),
        (tracker["rigid"], {"wandering", "travelling"}),
        (pins["cautious"], {"settled", "shares", "rebalanced"}),
        (pins["mean_drift"] == 0, {"settled", "shifted", "rescaled", "rebalanced"}),
        (pins["variance_drift"] == 0, {"settled", "rescaled", "rebalanced"}),
        (pins["share_drift"] == 0, {"shares", "rebalanced"}),
        (max(pins["components"] or [1]) > 1, {"settled"}),
        (memory["x"].shape[1] <= memory["label"].max(), {"shares"}),
        (len(memory["time"]) == 1, {"boundary"}),
    ]
    names = [name for name in PRIORS if not any(holds and name in barred for holds, barred in bars)]
    priors = PRIORS | ({"settled": 1.75} if tracker["rigid"] else {})
    distance = {"boundary": scores["distance"].get("still", 0.0)} | scores["distance"]
    worst = min(scores["log_likelihood"].values(), default=0.0)
    log_weights = [
        priors[name]
        - 3 * np.log(max(distance.get(name, 0.0), 0.0) + 0.003)
        + scores["labels"] * scores["log_likelihood"].get(name, worst)
        for name in names
    ]
    weights = softmax(np.multiply(log_weights, 20 / (20 + scores["labels"])))
    return dict(zip(names, weights.tolist(), strict=True))


def _add_readings(pool: Tree) -> None:
    """Give each boundary its rows, and each account that uses one its frame and its shares."""
    memory, alignment, scores = pool["memory"], pool.pop("alignment"), pool["scores"]
    memory["worth"] = np.ones(len(memory["x"]))
    shifted = memory["x"] - memory["centre"][memory["batch"]]
    rows = {"shifted": shifted, "rescaled": shifted / memory["scale"][memory["batch"]]}
    for name, boundary in pool["boundaries"].items():
        boundary["rows"] = rows.get(name, memory["x"])
    frame, shares = alignment["frame"], np.bincount(memory["label"]) / len(memory["label"])
    unmoved = {"centre": np.zeros_like(frame["centre"]), "scale": np.ones_like(frame["scale"])}
    readings = {
        "shifted": ("shifted", unmoved | {"centre": frame["centre"]}, shares),
        "rescaled": ("rescaled", frame, shares),
        "rebalanced": ("rescaled", alignment["rebalanced"], shares),
        "shares": ("still", unmoved, alignment["shares"]),
        "still": ("still", unmoved, shares),
        "boundary": ("boundary", unmoved, shares),
    }
    pool["readings"] = {
        name: {"boundary": boundary, "frame": own, "ratios": expected / shares, "forecast_ratios": None}
        for name, (boundary, own, expected) in readings.items()
    }
    scores |= {
        "held_out": {},
        "caution": _NO_CAUTION,
        "likelihood": {},
        "worth": np.empty(0),
        "by_exponent": {},
    }
    strangeness = {"share": 0.0, "columns": np.empty(0, dtype=np.int64), "too_many": False}
    pool |= {
        "frame": frame,
        "settled": alignment["settled"],
        "with_estimator": False,
        "strangeness": strangeness,
    }


def _add_learners(pool: Tree, tracker: Tree, width: int) -> Tree:
    """Put the pool's rows in the data's units, with untracked columns missing, and return its learners."""
    view, memory = tracker["view"], pool["memory"]

    def widened(values: np.ndarray, others: float) -> np.ndarray:
        result = np.full((*values.shape[:-1], width), others)
        result[..., view["columns"]] = values
        return result

    def frame(of: Tree) -> Tree:
        return {"centre": widened(of["centre"], 0.0), "scale": widened(of["scale"], 1.0)}

    pool["recent"] = widened(view["centre"] + view["scale"] * pool["recent"], np.nan)
    pool["learners_frame"] = frame(pool["frame"])
    rows = widened(view["centre"] + view["scale"] * memory["x"], np.nan)
    return {
        "units": frame(view),
        "memory": memory | frame(memory) | {"x": rows},
        "key": tracker["seed"] % 2**63,
        "least": 2,
    }
