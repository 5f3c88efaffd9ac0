"""The roles that options give to a table's columns."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from .blocks import name_key


@dataclass(frozen=True)
class Columns:
    """The role of each column. Names match whatever their case and the spaces around them.

    In ``features``, ``ignore``, ``categorical`` and ``time``, one entry may be several names with commas
    between. The header decides which commas are part of a name.

    Attributes
    ----------
    label : str
    features : tuple of str
        By default, every column that has no other role.
    ignore : tuple of str
    id, time, stream : str, optional
        A row's identifier, its time, and the stream that it belongs to. A time may be in several columns.
    trained_on : tuple of str, optional
        The features of a fitted model. The table must have just these, in any order, and may lack ``label``.
    categorical : tuple of str
        The features whose values are names and not numbers.
    labels_alone : bool
        Whether the table may instead have ``id`` and ``label`` and none of ``trained_on``.
    """

    label: str = "label"
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    id: str | None = None
    time: str | None = None
    stream: str | None = None
    trained_on: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    labels_alone: bool = False

    def spelt_out(self, present: Container[str]) -> "Columns":
        """Return these with one name in each entry, given the keys of a header's names."""
        lists: dict[str, Any] = {
            role: tuple(name for entry in getattr(self, role) for name in split_names(entry, present))
            for role in ("features", "ignore", "categorical")
        }
        return replace(self, **lists)

    def has_labels_alone(self, present: set[str]) -> bool:
        """Whether a header with these keys is that of late labels on their own."""
        if not (self.labels_alone and self.id and self.trained_on):
            return False
        needed = {name_key(self.id), name_key(self.label)}
        return needed <= present and present.isdisjoint(map(name_key, self.trained_on))

    def lacking(self, present: set[str]) -> list[str]:
        """Return the columns that a header with these keys ought to have, and has not."""
        if self.has_labels_alone(present):
            return []
        own = self.spelt_out(present)
        # Once a model is fitted, a table may lack the label and the columns that would be ignored anyway.
        named = (*(own.trained_on or (own.label, *own.ignore)), *own.features, *own.categorical)
        names = dict.fromkeys((*named, own.id, *split_names(own.time or "", present), own.stream))
        return [name for name in names if name and name_key(name) not in present]


def split_names(entry: str, present: Container[str]) -> list[str]:
    """Split at the commas that are not part of a name in the header."""
    parts, names = entry.split(","), []
    while parts:
        sizes = range(min(len(parts), 20), 1, -1)
        size = next((size for size in sizes if name_key(",".join(parts[:size])) in present), 1)
        names.append(",".join(parts[:size]).strip())
        del parts[:size]
    return names
