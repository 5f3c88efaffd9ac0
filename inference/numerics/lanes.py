"""Eight floats as one value in compiled code, which the processor's SIMD instructions handle together.

Numba vectorises loops, but not arithmetic on rows that are looked up by an index.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, given[0]).data
    row = context.cast(builder, given[1], signature.args[1], types.int64)
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [row])


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """Return the entries of a contiguous array from ``LANES * row`` on."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_address(context, builder, signature, given), align=8)

    return _lanes(array, row), write


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    """Undo :func:`load`."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], _address(context, builder, signature, given), align=8)

    return types.void(array, row, value), write


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """Return one float in every lane."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        first = builder.insert_element(ir.Constant(_VECTOR, None), given[0], cgutils.int32_t(0))
        return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(cgutils.int32_t, LANES), None))

    return _lanes(types.float64), write


@intrinsic
def plus(_: Any, a: Any, b: Any) -> Any:
    return _lanes(a, b), lambda context, builder, signature, given: builder.fadd(*given, flags=["contract"])


@intrinsic
def times(_: Any, a: Any, b: Any) -> Any:
    return _lanes(a, b), lambda context, builder, signature, given: builder.fmul(*given, flags=["contract"])


@intrinsic
def times_unless_zero(_: Any, a: Any, b: Any) -> Any:
    """Return the product, or zero where ``a`` is zero, even if ``b`` is not finite."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        zero = ir.Constant(_VECTOR, None)
        return builder.select(builder.fcmp_ordered("==", given[0], zero), zero, builder.fmul(*given))

    return _lanes(a, b), write
