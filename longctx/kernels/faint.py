"""The integer kernel with a cheaper way through faint blocks: those in which no key has much of a query's attention.

A long prompt is nearly all such blocks. Their scores stay in 16 bits, but their weights and values are rounded to
bytes, which multiply twice as fast. Each key's rounding is its own, so the errors of many faint keys mostly cancel.
"""

from longctx.kernels.flash import BLOCK
from longctx.kernels.integer import SMALLEST_UNIT, IntegerKernel, dot, magnitudes, rounded
from longctx.kernels.ir import Array, Value, Variable
from longctx.kernels.targets import Target

FAINT = 1 / 16
"""A block is faint for a tile if each query gives its best key there less than this share of its total so far."""
_VALUES_NORM, _WEIGHTS_NORM = 127, 244
"""Over the 64 keys of a 16-bit sum. Rounding adds at most 4 to each, and then their product still fits."""
_MANTISSA = 2**23
_TWO_LINES = 2.0814
"""The mean ratio of `_rough_exp2` to the true power."""


def source(target: Target, width: int, stored_in_bf16: bool) -> str:
    return str(_FaintKernel(target, width, stored_in_bf16).function)


def _word(parts: list[Value]) -> Value:
    """The lowest byte of the first, and the other three above it. Those must be 0 in the bits that are shifted in."""
    first, second, third, fourth = parts
    return first & 0xFF | second << 8 | third << 16 | fourth << 24


def _rough_exp2(bits: Value) -> Value:
    """Within 0.8%, and `_TWO_LINES` times too large. `bits` is 2^23 times the exponent plus 127.

    Read as a float, it lies on a straight line between two powers. A second line, half a power on, halves the gaps.
    """
    whole = bits.max(0).cast("fptosi", "i32")
    return (whole + _MANTISSA // 2).floats().intrinsic("fma", 0.5**0.5, whole.floats())


class _FaintKernel(IntegerKernel):
    """A word is four keys' bytes. Its product is two 16-bit sums: of the first two keys, and of the last two."""

    @property
    def _bytes(self) -> tuple[Array, Array]:
        """The values' words, [BLOCK / 4, width], and each feature's unit. They follow the 16-bit values' units."""
        words = self._extras(self.values, BLOCK, self.width)[1] + self.width
        return words, words + BLOCK // 4 * self.width

    def _pack_values(self, block: Value, count: Value, feature: int, lanes: int) -> None:
        super()._pack_values(block, count, feature, lanes)
        f, (words, units) = self.function, self._bytes
        squares = [Variable(f.constant(0, "float", lanes)) for _ in range(2)]
        with f.range(0, BLOCK, 4) as index:
            for n in range(4):
                x = self._value(block, count, index + n, feature, lanes)
                squares[n // 2].set(x.intrinsic("fma", x, squares[n // 2].get()))
        first, second = (magnitudes(each.get()) for each in squares)
        unit = first.max(second).floats().intrinsic("sqrt").max(SMALLEST_UNIT) * (1 / _VALUES_NORM)
        factor = unit.like(1) / unit
        with f.range(0, BLOCK, 4) as index:
            parts = [rounded(self._value(block, count, index + n, feature, lanes) * factor) & 0xFF for n in range(4)]
            words.store(index * (self.width // 4) + feature, _word(parts).floats())
        units.store(feature, unit)

    def _multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        values, weights = (words.cast("bitcast", "i8", 4 * words.lanes) for words in (first, second))
        sums = total.cast("bitcast", "i16", 2 * total.lanes)
        added = sums + self.function.call("llvm.x86.avx2.pmadd.ub.sw", [weights, values], sums)
        return added.cast("bitcast", "float", total.lanes)

    def _add_values(self, tile: Value, count: Value, peaks: list[Value]) -> None:
        lanes, (_, _, maxima, totals, _) = self.target.lanes, self._tile(tile)
        faint, columns = self.function.constant(1, "i1", lanes), []
        for column, highest in zip(self.columns, peaks, strict=True):
            unit, peak = self._unit_and_peak(tile, column, highest)
            below = peak - maxima.load(column, lanes)
            (share,) = self._exp2([below.min(0)])
            faint &= (below < 0) & (share < totals.load(column, lanes) * FAINT)
            columns.append((column, unit, peak, share))
        others = faint.cast("bitcast", f"i{lanes}", 1).cast("zext", "i32") < 2**lanes - 1
        with self.function.when(others):
            super()._add_values(tile, count, peaks)
        with self.function.when(others.where(others.like(0), others.like(1))):
            self._add_faint_values(tile, [self._faint_weights(tile, *each) for each in columns])

    def _faint_weights(self, tile: Value, column: int, unit: Value, peak: Value, share: Value) -> Value:
        """Overwrite a column of scores with its weights' words, add them to the totals, and return their unit.

        The sum of their squares is at most their sum, since none is above 1. That bounds their norm.
        """
        f, size, lanes, scores = self.function, self.target.tile, self.target.lanes, self.scores + column
        slope, shift = unit * _MANTISSA, (peak.like(127) - peak.max(-1e30)) * _MANTISSA
        sums = [Variable(self._vector(0)) for _ in range(4)]
        with f.range(0, BLOCK, 4) as key:
            for n, each in enumerate(sums):
                weight = _rough_exp2(scores.load((key + n) * size, lanes).intrinsic("fma", slope, shift))
                scores.store((key + n) * size, weight)
                each.set(each.get() + weight)
        total = (sums[0].get() + sums[1].get() + sums[2].get() + sums[3].get()) * (1 / _TWO_LINES)
        step = total.max(1).intrinsic("sqrt") * (1 / _WEIGHTS_NORM)
        factor = step.like(1 / _TWO_LINES) / step
        with f.range(0, BLOCK, 4) as key:
            parts = [scores.load((key + n) * size, lanes).intrinsic("fma", factor, _MANTISSA).bits() for n in range(4)]
            scores.store(key * (size // 4), _word(parts).floats())
        totals = self._tile(tile)[3]
        totals.store(column, total.intrinsic("fma", share, totals.load(column, lanes)))
        return step * share

    def _add_faint_values(self, tile: Value, factors: list[Value]) -> None:
        size, lanes, output, (words, units) = self.target.tile, self.target.lanes, self._tile(tile)[1], self._bytes
        with self.function.range(0, self.width, self.target.rows) as feature:
            for row, sums in enumerate(self._product(words + feature, (1, self.width), self.scores, BLOCK // 4)):
                unit = units.load(feature + row).splat(lanes)
                for column, total, factor in zip(self.columns, sums, factors, strict=True):
                    halves, at = total.cast("bitcast", "i16", 2 * lanes), (feature + row) * size + column
                    added = dot(halves, halves.like(1)).cast("sitofp", "float") * unit
                    output.store(at, added.intrinsic("fma", factor, output.load(at, lanes)))
