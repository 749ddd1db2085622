"""The attention kernel with its two products in 16-bit integers, for CPUs whose vectors have no bf16.

A word is two integers. Each query has a unit of its own, as have a block's keys and each feature of its values. The
units are chosen so that no sum can leave 32 bits. A block's weights are relative to its own highest score, so a far
block that gets little attention keeps all of its precision.

The products take Winograd's inner product (1968): a1 b1 + a2 b2 is (a1 + b2)(a2 + b1), less a1 a2 and b1 b2. Those two
cross terms are found once for each side. So half of the multiplications become additions, which have twice the pipes.
"""

import math

from longctx.kernels.flash import BLOCK, ROUNDING, Kernel
from longctx.kernels.ir import Array, Value, Variable

_LARGEST = 16_000
"""Of any integer, so that two can be added in 16 bits."""
_LONGEST = 46_000
"""The norm of a query or a key, so that their product fits in 32 bits."""
_LONGEST_FEATURE = 11_500
"""The norm of one feature over a block, so that its product with a block of the largest weights does."""
SMALLEST_UNIT = 1e-18
"""The product of two is still a normal number."""
_UNROLL = 2


def _integers(array: Array) -> Array:
    return Array(array.address, "i32")


def rounded(x: Value) -> Value:
    return (x + ROUNDING).bits() - x.like(ROUNDING).bits()


def word_of(low: Value, high: Value) -> Value:
    return low & 0xFFFF | high << 16


def halves_of(words: Value) -> Value:
    return words.cast("bitcast", "i16", 2 * words.lanes)


def magnitudes(x: Value) -> Value:
    """As bits, which sort a NaN above all. So it spoils the unit, and is not hidden."""
    return x.bits() & 0x7FFFFFFF


def unit_for(bounds: Value, most: int = _LARGEST, longest: int = _LONGEST) -> Value:
    """In it, a vector within these `magnitudes` has no element above `most`, and no norm above `longest`."""
    largest = bounds.reduce("smax").floats().max(SMALLEST_UNIT)
    shares = bounds.floats() / largest.splat(bounds.lanes)
    squares = (rounded(shares * shares * 2**20) + 1).reduce("add").cast("sitofp", "float") / 2**20
    return (largest * (squares.intrinsic("sqrt") / longest).max(1 / most)).max(SMALLEST_UNIT)


def _paired(parts: list[Value]) -> tuple[Value, Value, Value]:
    """Four vectors as two of words, and their cross terms."""
    a, b, c, d = map(rounded, parts)
    return word_of(a, b), word_of(c, d), a * c + b * d


class IntegerKernel(Kernel):
    """Words take half of the room that fp32 does. The units and the negated cross terms lie in the other half."""

    def _padded(self, count: Value) -> Value:
        """The values' cross terms are over a whole block."""
        return count.like(BLOCK)

    def _extras(self, words: Array, count: int, size: int) -> tuple[Array, Array]:
        """The cross terms and the units that follow `count` vectors' words. Each is `size` long."""
        start = words + count * self.width // 2
        return _integers(start), start + size

    def _quarters(self, vector: Array) -> list[Value]:
        return [self._read(vector, at, self.width // 4) for at in range(0, self.width, self.width // 4)]

    def _pack_vector(self, quarters: list[Value], factor: Value, words: Array) -> Value:
        """A query or a key, times `factor`. Its two halves make the pairs. Return the cross term."""
        quarter = self.width // 4
        first, second, cross = _paired([each * factor.splat(quarter) for each in quarters])
        words.store(0, first)
        words.store(quarter, second)
        return cross.reduce("add") * -1

    def _pack_query(self, query: Array, scale: Value, lane: Array) -> None:
        f, size = self.function, self.target.tile
        unit = unit_for(magnitudes(self._read(query, 0, self.width) * scale.splat(self.width)))
        words, (crosses, units) = f.local("i32", self.width // 2), self._extras(lane, size, size)
        crosses.store(0, self._pack_vector(self._quarters(query), scale / unit, words))
        units.store(0, unit)
        with f.range(0, self.width // 2) as word:
            lane.store(word * size, words.load(word))

    def _pack(self, block: Value, count: Value) -> None:
        count = (self.job["keys"] - block).min(BLOCK)  # or the units would depend on where a task ends
        self._pack_keys(block, count)
        for feature in range(0, self.width, 16):
            self._pack_values(block, count, feature, min(16, self.width - feature))

    def _pack_keys(self, block: Value, count: Value) -> None:
        f, (crosses, units) = self.function, self._extras(self.keys, BLOCK, BLOCK)
        largest = Variable(f.constant(0, "i32", self.width))
        with f.range(block, block + count) as token:
            largest.set(largest.get().max(magnitudes(self._read(self._token("k", self.head, token), 0, self.width))))
        units.store(0, unit := unit_for(largest.get()))
        factor = unit.like(1) / unit
        with f.range(0, self._padded(count)) as index:
            key = self._quarters(self._token("k", self.head, block + index.min(count - 1)))
            crosses.store(index, self._pack_vector(key, factor, self.keys + index * (self.width // 2)))

    def _value(self, block: Value, count: Value, index: Value, feature: int, lanes: int) -> Value:
        """The last of a block's `count` values is repeated to fill it."""
        return self._read(self._token("v", self.head, block + index.min(count - 1)), feature, lanes)

    def _pack_values(self, block: Value, count: Value, feature: int, lanes: int) -> None:
        f, (crosses, units) = self.function, self._extras(self.values, BLOCK, self.width)
        squares, cross = Variable(f.constant(0, "float", lanes)), Variable(f.constant(0, "i32", lanes))

        with f.range(0, self._padded(count)) as index:
            squares.set((x := self._value(block, count, index, feature, lanes)).intrinsic("fma", x, squares.get()))
        unit = squares.get().intrinsic("sqrt").max(SMALLEST_UNIT) * (1 / _LONGEST_FEATURE)
        factor = unit.like(1) / unit
        with f.range(0, self._padded(count), 4) as index:
            *words, term = _paired([self._value(block, count, index + n, feature, lanes) * factor for n in range(4)])
            for row, word in enumerate(words):
                self.values.store(index * (self.width // 2) + (row * self.width + feature), word)
            cross.set(cross.get() - term)
        crosses.store(feature, cross.get())
        units.store(feature, unit)

    def _dot(self, first: Value, second: Value) -> Value:
        """Of each word's two halves."""
        returned = self.function.constant(0, "i32", self.target.lanes)
        return self.function.call("llvm.x86.avx2.pmadd.wd", [first, second], returned)

    def _integer_product(
        self, left: Array, strides: tuple[int, int], right: Array, depth: int, apart: int, firsts: list[list[Value]]
    ) -> list[list[Value]]:
        """As `Kernel._product`, added to `firsts`. Words that are `apart` make a pair: 1, or half of the `depth`."""
        tile, lanes, left, right = self.target.tile, self.target.lanes, _integers(left), _integers(right)
        sums, step = [list(map(Variable, row)) for row in firsts], 2 if apart == 1 else 1
        with self.function.range(0, depth // 2 * step, _UNROLL * step) as start:
            left, right = left + start * strides[1], right + start * tile
            for pair in ((at, at + apart) for at in range(0, _UNROLL * step, step)):
                vectors = [[halves_of(right.load(at * tile + column, lanes)) for at in pair] for column in self.columns]
                for row, totals in enumerate(sums):
                    a1, a2 = (halves_of(left.load(row * strides[0] + at * strides[1]).splat(lanes)) for at in pair)
                    for total, (b1, b2) in zip(totals, vectors, strict=True):
                        total.set(total.get() + self._dot(a1 + b2, a2 + b1))
        return [[total.get().cast("sitofp", "float") for total in totals] for totals in sums]

    def _crossed(self, rows: Array, columns: list[Value]) -> list[list[Value]]:
        return [[rows.load(row).splat(self.target.lanes) + each for each in columns] for row in range(self.target.rows)]

    def _lowest_peak(self, tile: Value, column: int) -> Value:
        return self._vector(-math.inf)

    def _scores(self, queries: Array, key: Value) -> list[list[Value]]:
        """In the query's unit times the keys'."""
        size, words = self.target.tile, self.width // 2
        own = [self._extras(queries, size, size)[0].load(column, self.target.lanes) for column in self.columns]
        firsts = self._crossed(self._extras(self.keys, BLOCK, BLOCK)[0] + key, own)
        return self._integer_product(self.keys + key * words, (words, 1), queries, words, words // 2, firsts)

    def _weights(self, scores: Array, unit: Value, peak: Value) -> tuple[Value, Value]:
        """Overwrite a column of scores with its weights' words. Return their sum, and their negated cross term."""
        size, lanes, zero = self.target.tile, self.target.lanes, self.function.constant(0, "i32", self.target.lanes)
        total, cross, shift = Variable(zero), Variable(zero), peak.like(math.log2(_LARGEST)) - peak
        with self.function.range(0, BLOCK, 4) as key:
            logits = [scores.load((key + n) * size, lanes).intrinsic("fma", unit, shift) for n in range(4)]
            found = [(weight + ROUNDING).bits() for weight in self._exp2(logits)]
            words = list(map(word_of, found[::2], found[1::2]))
            for row, word in enumerate(words):
                scores.store(key * (size // 2) + row * size, word)
            first, second = map(halves_of, words)
            total.set(total.get() + self._dot(first + second, first.like(1)))
            cross.set(cross.get() - self._dot(first, second))
        return total.get().cast("sitofp", "float"), cross.get()

    def _score_unit(self, tile: Value, column: int) -> Value:
        size, lanes = self.target.tile, self.target.lanes
        own = self._extras(self._tile(tile)[0], size, size)[1].load(column, lanes)
        return own * self._extras(self.keys, BLOCK, BLOCK)[1].load().splat(lanes)

    def _add_values(self, tile: Value, count: Value, peaks: list[Value]) -> None:
        size, lanes = self.target.tile, self.target.lanes
        _, output, maxima, totals, _ = self._tile(tile)
        crosses, factors = [], []
        for column, highest in zip(self.columns, peaks, strict=True):
            unit = self._score_unit(tile, column)
            peak, before = (highest * unit).max(-3e38), maxima.load(column, lanes)
            added, cross = self._weights(self.scores + column, unit, peak)
            maxima.store(column, after := peak.max(before))
            decay, share = self._exp2([before - after, peak - after])
            share *= 1 / _LARGEST
            totals.store(column, totals.load(column, lanes).intrinsic("fma", decay, added * share))
            crosses.append(cross)
            factors.append((decay, share))
        own, units = self._extras(self.values, BLOCK, self.width)
        with self.function.range(0, self.width, self.target.rows) as feature:
            firsts = self._crossed(own + feature, crosses)
            found = self._integer_product(self.values + feature, (1, self.width), self.scores, BLOCK // 2, 1, firsts)
            for row, sums in enumerate(found):
                unit = units.load(feature + row).splat(lanes)
                for column, total, (decay, share) in zip(self.columns, sums, factors, strict=True):
                    at = (feature + row) * size + column
                    output.store(at, output.load(at, lanes).intrinsic("fma", decay, total * unit * share))
