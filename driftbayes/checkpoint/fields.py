"""The terms in which a schema is declared. Each writes a value as plain data, and checks it on reading."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

type Sizes = dict[str, int]
"""The lengths of the named dimensions that have been met so far in one :class:`Struct`."""


class SchemaError(ValueError):
    """A tree does not have the form that its schema declares."""


class Field(Protocol):
    """How one value is stored."""

    def write(self, value: Any) -> Any: ...

    def read(self, stored: Any, sizes: Sizes) -> Any: ...


class Scalar:
    """A value that is stored as the Python type ``kind``, and may be read from any of ``accepted``."""

    def __init__(self, kind: type, *accepted: type) -> None:
        self._kind, self._accepted = kind, (kind, *accepted)

    def write(self, value: Any) -> Any:
        return self._kind(value)

    def read(self, stored: Any, sizes: Sizes) -> Any:
        if not isinstance(stored, self._accepted):
            raise SchemaError(f"expected {self._kind.__name__}, found {type(stored).__name__}")
        return self._kind(stored)


BOOL = Scalar(bool, np.bool_)
INT = Scalar(int, np.integer)
FLOAT = Scalar(float, int, np.floating, np.integer)
TEXT = Scalar(str)


class Array:
    """An array. Dimensions of one name have one length throughout a :class:`Struct`; None is any length.

    A dimension that is a number has just that length.
    With ``dtype=None`` it is read in the type in which it was stored.
    """

    def __init__(self, *dims: str | int | None, dtype: type | None = np.float64) -> None:
        self._dims, self._dtype = dims, dtype

    def write(self, value: Any) -> Any:
        return value

    def read(self, stored: Any, sizes: Sizes) -> Any:
        if not isinstance(stored, np.ndarray) or stored.ndim != len(self._dims):
            raise SchemaError(f"expected an array with dimensions {self._dims}")
        for dim, size in zip(self._dims, stored.shape, strict=True):
            if isinstance(dim, int) and size != dim:
                raise SchemaError(f"expected a length of {dim}, found {size}")
            if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                raise SchemaError(f"{dim} has length {size} here, and {sizes[dim]} elsewhere")
        return np.asarray(stored).astype(self._dtype or stored.dtype, casting="same_kind", copy=False)


def codes(*dims: str | int | None) -> Array:
    """Return the field of an array of whole numbers."""
    return Array(*dims, dtype=np.int64)


class Records:
    """A structured array, stored as an array for each field. ``dtype`` finds its type from those."""

    def __init__(self, dtype: Callable[[Any], np.dtype[Any]]) -> None:
        self._dtype = dtype

    def write(self, value: Any) -> dict[str, Any]:
        return {name: np.ascontiguousarray(value[name]) for name in value.dtype.names}

    def read(self, stored: Any, sizes: Sizes) -> Any:
        dtype = self._dtype(stored)
        names = dtype.names or ()
        records = np.empty(len(stored[names[0]]), dtype)
        for name in names:
            if np.shape(stored[name]) != records[name].shape:
                raise SchemaError(f"{name} has the shape {np.shape(stored[name])}, not {records[name].shape}")
            records[name] = stored[name]
        return records


class Plain:
    """None, a truth value, a number or text, stored as it is."""

    def write(self, value: Any) -> Any:
        return value

    def read(self, stored: Any, sizes: Sizes) -> Any:
        if not isinstance(stored, int | float | str | None):
            raise SchemaError(f"expected a plain value, found {type(stored).__name__}")
        return stored


class Named:
    """A position in a table of constants. Its name is stored, so that the table may change."""

    def __init__(self, table: Sequence[str]) -> None:
        self._table = table

    def write(self, value: int) -> str:
        return self._table[value]

    def read(self, stored: Any, sizes: Sizes) -> int:
        if stored not in self._table:
            raise SchemaError(f"{stored!r} is not one of {self._table}")
        return self._table.index(stored)


class Maybe:
    """A value, or None."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def write(self, value: Any) -> Any:
        return None if value is None else self._field.write(value)

    def read(self, stored: Any, sizes: Sizes) -> Any:
        return None if stored is None else self._field.read(stored, sizes)


class Many:
    """A sequence, which is stored as a list and read ``into`` a tuple unless told otherwise."""

    def __init__(self, field: Field, into: Callable[[Any], Any] = tuple) -> None:
        self._field, self._into = field, into

    def write(self, value: Any) -> list[Any]:
        return [self._field.write(item) for item in value]

    def read(self, stored: Any, sizes: Sizes) -> Any:
        return self._into([self._field.read(item, sizes) for item in stored])


class ByName:
    """A dictionary whose keys are text."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def write(self, value: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._field.write(item) for name, item in value.items()}

    def read(self, stored: Any, sizes: Sizes) -> dict[str, Any]:
        return {name: self._field.read(item, sizes) for name, item in stored.items()}


class Struct:
    """A dataclass or named tuple, stored as a dictionary with exactly the keys of ``fields``.

    ``attributes`` maps a stored key to its name in memory where the two differ, so that renaming an attribute
    does not change the format. Every attribute must be declared, so that a new one cannot be lost unnoticed.
    """

    def __init__(self, cls: Any, attributes: Mapping[str, str] | None = None, /, **fields: Field) -> None:
        self._cls = cls
        self._fields = [(key, (attributes or {}).get(key, key), field) for key, field in fields.items()]
        names = getattr(cls, "_fields", None) or [one.name for one in dataclasses.fields(cls) if one.init]
        if differing := set(names) ^ {attribute for _, attribute, _ in self._fields}:
            raise NotImplementedError(f"{cls.__name__} and its schema differ in {sorted(differing)}.")

    def write(self, value: Any) -> dict[str, Any]:
        return {key: field.write(getattr(value, attribute)) for key, attribute, field in self._fields}

    def read(self, stored: Any, sizes: Sizes | None = None) -> Any:
        own: Sizes = {}
        values = {}
        for key, attribute, field in self._fields:
            try:
                values[attribute] = field.read(stored[key], own)
            except SchemaError as error:
                raise SchemaError(f"{key}: {error}") from None
        return self._cls(**values)
