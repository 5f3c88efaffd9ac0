"""The schema of a ``ParticleFilter``, and its migrations."""

from typing import Any

from .archive import Tree


def write(particle_filter: Any, with_code: bool) -> Tree:
    return particle_filter._to_tree()


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    return cls._from_tree(tree, **code)


def migrate(tree: Tree, version: int) -> Tree:
    return tree  # formats 1 and 2 agree
