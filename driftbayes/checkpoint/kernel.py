"""How both GP classifiers store a kernel: as its form, or else as a few values by which to recognise it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from driftbayes.models import kernels

from .archive import CheckpointError, Tree


def write(argument: Any, form: kernels.KernelForm, probe: Callable[[], Any], with_code: bool) -> Tree:
    """Return the tree of the kernel that was given as ``argument``. ``probe`` returns some of its values."""
    whole = with_code or form.key is not None
    return {
        "form": form.tree if whole else None,
        "is_object": not isinstance(argument, str | None),
        "probe": None if whole else probe(),
    }


def read_form(tree: Tree, width: int, code: dict[str, Any]) -> kernels.KernelForm:
    """Return the stored form, or that of the kernel that was passed to ``load``."""
    if set(code) != (set() if tree["form"] else {"kernel"}):
        raise CheckpointError(
            f"This checkpoint is complete, so load takes no {', '.join(code)}."
            if tree["form"]
            else "This classifier's kernel is your own code. Pass it again: load(path, kernel=...)."
        )
    if tree["form"]:
        return kernels.KernelForm(tree["form"], width)
    return kernels.KernelForm.of(code["kernel"], width)


def check(tree: Tree, same_parameters: bool, probe: Callable[[], Any]) -> None:
    """Refuse a kernel that was passed to ``load`` unless it is the one that was fitted."""
    if not tree["form"] and not (same_parameters and np.allclose(probe(), tree["probe"], atol=0)):
        raise CheckpointError("The kernel that was passed is not the one that was fitted.")


def from_format_1(holder: Tree) -> Tree:
    """Take the three entries in which format 1 stored a kernel out of ``holder``, and return them as one."""
    return {
        "form": holder.pop("kernel"),
        "is_object": holder.pop("kernel_is_object"),
        "probe": holder.pop("kernel_probe"),
    }
