"""The integer kernel with a cheaper way through faint blocks: those in which no key has much of a query's attention.

A long prompt is nearly all such blocks. Both of their products are in bytes, which multiply twice as fast. Each key's
rounding is its own, so the errors of many faint keys mostly cancel. Any other block is done again in 16 bits.
"""

import math

from longctx.kernels.flash import BLOCK
from longctx.kernels.integer import SMALLEST_UNIT, IntegerKernel, halves_of, magnitudes, rounded, unit_for, word_of
from longctx.kernels.ir import Array, Value, Variable

FAINT = 1 / 32
"""A block is faint for a tile if each query gives its best key there less than this share of its total so far."""
NARROWEST = 16
"""A narrower head has no room for its bytes beside its 16-bit words."""
_COARSEST = 0.635
"""Bits. A block is not faint if the longest query and key could have a score with more rounding, as a deviation."""
_MOST_ABOVE = 20
"""A faint block leaves a query's maximum as it is, unless it would pass that by this many bits."""
_VALUES_NORM, _WEIGHTS_NORM = 127, 244
"""Over the 64 keys of a 16-bit sum. Rounding adds at most 4 to each, and then their product still fits."""
MANTISSA = 2**23
TWO_LINES = 2.0814
"""The mean ratio of `rough_exp2` to the true power."""


def byte_word(parts: list[Value]) -> Value:
    """The lowest byte of the first, and the other three above it. Those must be 0 in the bits that are shifted in."""
    first, second, third, fourth = parts
    return first & 0xFF | second << 8 | third << 16 | fourth << 24


def _byte_unit(quarters: list[Value], limits: tuple[int, int]) -> Value:
    """As bits, which keep a NaN."""
    first, second = (unit_for(magnitudes(low.joined(high)), *limits) for low, high in (quarters[:2], quarters[2:]))
    return magnitudes(first).max(magnitudes(second))


def rough_exp2(bits: Value) -> Value:
    """Within 0.8%, and `TWO_LINES` times too large. `bits` is 2^23 times the exponent plus 127.

    Read as a float, it lies on a straight line between two powers. A second line, half a power on, halves the gaps.
    """
    whole = bits.max(0).cast("fptosi", "i32")
    return (whole + MANTISSA // 2).floats().intrinsic("fma", 0.5**0.5, whole.floats())


class FaintKernel(IntegerKernel):
    """A word is four bytes. A product of words is two 16-bit sums: of their first two bytes, and of their last two.

    The bytes lie after the 16-bit words and their units.
    """

    query_limits, key_limits = (63, 140), (127, 218)
    """The largest byte, and the norm of either half. With rounding, the product of two halves still fits in 16 bits."""

    @property
    def _offset(self) -> int:
        """Added to a query's bytes, since the product takes one side unsigned."""
        return self.query_limits[0] + 1

    def _sum_word(self, low: Value, high: Value) -> Value:
        return word_of(low, high)

    def _total(self, sums: Value) -> Value:
        halves = halves_of(sums)
        return self._dot(halves, halves.like(1)).cast("sitofp", "float")

    def _query_bytes(self, queries: Array) -> tuple[Array, Array]:
        """The words, [width / 4, tile], and each query's unit."""
        size = self.target.tile
        units = self._extras(queries, size, size)[1] + size
        return units + size, units

    @property
    def _key_bytes(self) -> tuple[Array, Array, Array, Array]:
        """The centred keys' words, what undoes `_offset` for each, their mean as 16-bit words, and their unit."""
        words = self._extras(self.keys, BLOCK, BLOCK)[1] + self.target.lanes
        firsts = words + BLOCK * self.width // 4
        return words, firsts, firsts + BLOCK, firsts + BLOCK + self.width // 2

    @property
    def _value_bytes(self) -> tuple[Array, Array]:
        """The values' words, [BLOCK / 4, width], and each feature's unit."""
        words = self._extras(self.values, BLOCK, self.width)[1] + self.width
        return words, words + BLOCK // 4 * self.width

    def _pack_query(self, query: Array, scale: Value, lane: Array) -> None:
        super()._pack_query(query, scale, lane)
        f, quarter, (words, units) = self.function, self.width // 4, self._query_bytes(lane)
        quarters, packed = [each * scale.splat(quarter) for each in self._quarters(query)], f.local("float", quarter)
        units.store(0, unit := _byte_unit(quarters, self.query_limits).floats())
        packed.store(0, byte_word([rounded(each / unit.splat(quarter)) + self._offset for each in quarters]).floats())
        with f.range(0, quarter) as word:
            words.store(word * self.target.tile, packed.load(word))

    def _pack_keys(self, block: Value, count: Value) -> None:
        """Neighbouring keys have much in common, which would take most of a byte."""
        super()._pack_keys(block, count)
        f, quarter, (words, firsts, mean_words, units) = self.function, self.width // 4, self._key_bytes
        sums, largest = [Variable(f.constant(0, "float", quarter)) for _ in range(4)], Variable(f.constant(0, "i32"))

        def key(index: Value) -> list[Value]:
            return self._quarters(self._token("k", self.head, block + index.min(count - 1)))

        with f.range(0, BLOCK) as index:
            for total, part in zip(sums, key(index), strict=True):
                total.set(total.get() + part)
        mean, wide_unit = [total.get() * (1 / BLOCK) for total in sums], self._extras(self.keys, BLOCK, BLOCK)[1].load()
        self._pack_vector(mean, wide_unit.like(1) / wide_unit, mean_words)
        with f.range(0, BLOCK) as index:
            largest.set(largest.get().max(_byte_unit(list(map(Value.__sub__, key(index), mean)), self.key_limits)))
        units.store(0, unit := largest.get().floats())
        factor = (unit.like(1) / unit).splat(quarter)
        with f.range(0, BLOCK) as index:
            a, b, c, d = (rounded((part - centre) * factor) for part, centre in zip(key(index), mean, strict=True))
            words.store(index * quarter, byte_word([each & 0xFF for each in (a, b, c, d)]).floats())
            low, high = (half.reduce("add") * -self._offset for half in (a + b, c + d))
            firsts.store(index, self._sum_word(low, high).floats())

    def _value_unit(self, block: Value, count: Value, feature: int, lanes: int) -> Value:
        f = self.function
        squares = [Variable(f.constant(0, "float", lanes)) for _ in range(2)]
        with f.range(0, BLOCK, 4) as index:
            for n in range(4):
                x = self._value(block, count, index + n, feature, lanes)
                squares[n // 2].set(x.intrinsic("fma", x, squares[n // 2].get()))
        first, second = (magnitudes(each.get()) for each in squares)
        return first.max(second).floats().intrinsic("sqrt").max(SMALLEST_UNIT) * (1 / _VALUES_NORM)

    def _pack_values(self, block: Value, count: Value, feature: int, lanes: int) -> None:
        super()._pack_values(block, count, feature, lanes)
        f, (words, units), unit = self.function, self._value_bytes, self._value_unit(block, count, feature, lanes)
        factor = unit.like(1) / unit
        with f.range(0, BLOCK, 4) as index:
            parts = [rounded(self._value(block, count, index + n, feature, lanes) * factor) & 0xFF for n in range(4)]
            words.store(index * (self.width // 4) + feature, byte_word(parts).floats())
        units.store(feature, unit)

    def _multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        signed, unsigned = (words.cast("bitcast", "i8", 4 * words.lanes) for words in (first, second))
        sums = total.cast("bitcast", "i16", 2 * total.lanes)
        added = sums + self.function.call("llvm.x86.avx2.pmadd.ub.sw", [unsigned, signed], sums)
        return added.cast("bitcast", "float", total.lanes)

    def _byte_scores(self, queries: Array) -> list[Value]:
        """Store a block's scores against its centred keys, and return each column's highest."""
        size, quarter, (keys, firsts, *_) = self.target.tile, self.width // 4, self._key_bytes
        peaks, words = [Variable(self._vector(-math.inf)) for _ in self.columns], self._query_bytes(queries)[0]
        with self.function.range(0, BLOCK, self.target.rows) as key:
            for row, sums in enumerate(self._product(keys + key * quarter, (quarter, 1), words, quarter, firsts + key)):
                for column, total, peak in zip(self.columns, sums, peaks, strict=True):
                    self.scores.store((key + row) * size + column, score := self._total(total))
                    peak.set(peak.get().max(score))
        return [peak.get() for peak in peaks]

    def _mean_score(self, tile: Value, column: int) -> Value:
        """Against the block's mean key, from 16-bit words."""
        size, lanes, mean = self.target.tile, self.target.lanes, self._key_bytes[2]
        total = Variable(self.function.constant(0, "i32", lanes))
        with self.function.range(0, self.width // 2) as word:
            pair = self._tile(tile)[0].load(word * size + column, lanes), mean.load(word).splat(lanes)
            total.set(total.get() + self._dot(*(each.cast("bitcast", "i16", 2 * lanes) for each in pair)))
        return total.get().cast("sitofp", "float") * self._score_unit(tile, column)

    def _attend(self, tile: Value, first: Value, block: Value) -> None:
        """A block that needs no mask is tried in bytes first."""
        f, lanes, (queries, _, maxima, totals, _) = self.function, self.target.lanes, self._tile(tile)
        _, all_from, _, all_to = self._visible(first, self.target.tile)
        left, faint, columns = Variable(f.constant(1, "i32")), f.constant(1, "i1", lanes), []
        coarsest = _COARSEST * 6**0.5 / math.hypot(self.query_limits[1], self.key_limits[1])
        with f.when((all_from < block + 1) & (block + (BLOCK - 1) < all_to)):
            for column, highest in zip(self.columns, self._byte_scores(queries), strict=True):
                unit = self._query_bytes(queries)[1].load(column, lanes) * self._key_bytes[3].load().splat(lanes)
                above = highest * unit + self._mean_score(tile, column) - maxima.load(column, lanes)
                (share,) = self._exp2([above.min(_MOST_ABOVE)])
                faint &= (unit < coarsest) & (above < _MOST_ABOVE) & (share < totals.load(column, lanes) * FAINT)
                columns.append((column, unit, highest * unit, share))
            with f.when(f.constant(2**lanes - 2, "i32") < faint.cast("bitcast", f"i{lanes}", 1).cast("zext", "i32")):
                self._add_faint_values(tile, [self._faint_weights(tile, *each) for each in columns])
                left.set(f.constant(0, "i32"))
        with f.when(f.constant(0, "i32") < left.get()):
            super()._attend(tile, first, block)

    def _faint_weights(self, tile: Value, column: int, unit: Value, peak: Value, share: Value) -> Value:
        """Overwrite a column of scores with its weights' words, add them to the totals, and return their unit."""
        total, step = self._byte_weights(self.scores + column, unit * MANTISSA, (peak.like(127) - peak) * MANTISSA)
        totals = self._tile(tile)[3]
        totals.store(column, total.intrinsic("fma", share, totals.load(column, self.target.lanes)))
        return step * share

    def _byte_weights(self, scores: Array, slope: Value, shift: Value) -> tuple[Value, Value]:
        """Their sum and their unit. None is above 1, so the sum bounds that of their squares, and so their norm."""
        f, size, lanes = self.function, self.target.tile, self.target.lanes
        sums = [Variable(self._vector(0)) for _ in range(4)]
        with f.range(0, BLOCK, 4) as key:
            for n, each in enumerate(sums):
                weight = rough_exp2(scores.load((key + n) * size, lanes).intrinsic("fma", slope, shift))
                scores.store((key + n) * size, weight)
                each.set(each.get() + weight)
        total = (sums[0].get() + sums[1].get() + sums[2].get() + sums[3].get()) * (1 / TWO_LINES)
        step = total.max(1).intrinsic("sqrt") * (1 / _WEIGHTS_NORM)
        factor = step.like(1 / TWO_LINES) / step
        with f.range(0, BLOCK, 4) as key:
            parts = [scores.load((key + n) * size, lanes).intrinsic("fma", factor, MANTISSA).bits() for n in range(4)]
            scores.store(key * (size // 4), byte_word(parts).floats())
        return total, step

    def _add_faint_values(self, tile: Value, factors: list[Value]) -> None:
        size, lanes, output = self.target.tile, self.target.lanes, self._tile(tile)[1]
        words, units = self._value_bytes
        with self.function.range(0, self.width, self.target.rows) as feature:
            for row, sums in enumerate(self._product(words + feature, (1, self.width), self.scores, BLOCK // 4)):
                unit = units.load(feature + row).splat(lanes)
                for column, total, factor in zip(self.columns, sums, factors, strict=True):
                    at = (feature + row) * size + column
                    output.store(at, (self._total(total) * unit).intrinsic("fma", factor, output.load(at, lanes)))
