"""The tests that trees make on a whole block of rows at once, with a byte for each row.

They are written in LLVM's vectors, which any processor can run, because only so do the rows stay in registers.
"""

from typing import Any

from rankstream.features.columns.types import Array, Index
from rankstream.features.kernels import intrinsic, subroutine

BLOCK = 128
"""Rows are taken this many at a time, so that the loops have a fixed length and become vector instructions."""


@subroutine
def set_bits(bins: Array, splits: Index, first: int, count: int, out: Array, at: int) -> None:
    """Write a bit for each of up to eight splits to each row of `out[at:]`, the first one's lowest.

    A row of `splits` has a column and a threshold, and its bit is set where that column's bin is above it.
    """
    _set_bits(bins, splits, first, count, out, at)


@subroutine
def move_rows(bins: Array, words: Array, first: int, last: int, reached: Array, at: int) -> None:
    """Write the leaf of each row to `reached[at:]`, after the moves of `words[first:last]`."""
    _move_rows(bins, words, first, last, reached, at)


class _Writer:
    """The writer of one function's instructions. Arrays are given by their place among its arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        from llvmlite import ir
        from numba.core import cgutils

        self._context, self._builder, self._types, self._values = context, builder, signature.args, values
        self.byte, self.lane = ir.IntType(8), ir.IntType(32)
        self._block, self._lanes = ir.VectorType(self.byte, BLOCK), ir.VectorType(self.lane, BLOCK)
        self.result = cgutils.alloca_once_value(builder, self._block(None))
        """A variable with a byte for each row, which starts at 0."""

    def address(self, array: int, offset: Any) -> Any:
        """The address of an array's item."""
        opened = self._context.make_array(self._types[array])(self._context, self._builder, self._values[array])
        return self._builder.gep(opened.data, [offset])

    def for_each_row(self, byte: Any) -> Any:
        """A block in which every row has this byte."""
        one = self._builder.insert_element(self._block(None), byte, self.lane(0))
        return self._builder.shuffle_vector(one, one, self._lanes(None))

    def load_block(self, array: int, offset: Any) -> Any:
        """The block that starts at an array's item."""
        return self._builder.load(self._block_address(array, offset), align=1)

    def store_result(self, array: int, offset: Any) -> None:
        """Write `result` to an array, from this item on."""
        self._builder.store(self._builder.load(self.result), self._block_address(array, offset), align=1)

    def _block_address(self, array: int, offset: Any) -> Any:
        return self._builder.bitcast(self.address(array, offset), self._block.as_pointer())


@intrinsic
def _set_bits(_: Any, bins: Any, splits: Any, first: Any, count: Any, out: Any, at: Any) -> Any:
    from numba import types
    from numba.core import cgutils

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        writer, integer = _Writer(context, builder, signature, values), values[2].type
        with cgutils.for_range(builder, values[3]) as level:
            split = builder.mul(builder.add(values[2], level.index), integer(2))
            column = builder.load(writer.address(1, split))
            threshold = builder.load(writer.address(1, builder.add(split, integer(1))))
            thresholds = writer.for_each_row(builder.trunc(threshold, writer.byte))
            holds = builder.icmp_unsigned(">", writer.load_block(0, builder.mul(column, integer(BLOCK))), thresholds)
            bit = writer.for_each_row(builder.trunc(builder.shl(integer(1), level.index), writer.byte))
            before = builder.load(writer.result)
            builder.store(builder.select(holds, builder.add(before, bit), before), writer.result)
        writer.store_result(4, values[5])
        return context.get_dummy_value()

    return types.void(bins, splits, types.int64, types.int64, out, types.int64), emit


@intrinsic
def _move_rows(_: Any, bins: Any, words: Any, first: Any, last: Any, reached: Any, at: Any) -> Any:
    from numba import types
    from numba.core import cgutils

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        writer = _Writer(context, builder, signature, values)
        with cgutils.for_range_slice(builder, values[2], values[3], values[2].type(1)) as (move, _):
            word_address = writer.address(1, move)
            first_byte = builder.bitcast(word_address, writer.byte.as_pointer())
            fields = (builder.load(builder.gep(first_byte, [writer.lane(position)])) for position in range(4))
            source, target, threshold, mask = map(writer.for_each_row, fields)
            word = builder.load(word_address)
            column = writer.load_block(0, builder.lshr(word, word.type(32)))
            before = builder.load(writer.result)
            passes = builder.icmp_unsigned(">", builder.and_(column, mask), threshold)
            moves = builder.and_(passes, builder.icmp_unsigned("==", before, source))
            builder.store(builder.select(moves, target, before), writer.result)
        writer.store_result(4, values[5])
        return context.get_dummy_value()

    return types.void(bins, words, types.int64, types.int64, reached, types.int64), emit
