"""Flash attention (Dao et al., 2022) for x86 vector registers, written out as LLVM IR.

A tile of queries lies across the lanes of a few registers, and keys and values are broadcast to it one number at a
time. So softmax needs no sum across lanes, and both products are the same loop. A task is some tiles of one key
head's queries. It packs each block of keys and values once, and takes all of its tiles through that block.

The products read 32-bit words. A word is one fp32 number, or two bf16 numbers that are summed over together.
"""

import math
from collections.abc import Callable

from longctx.kernels.ir import Array, Function, Value, Variable
from longctx.kernels.targets import Target

NAME = "flash_attention"
BLOCK = 128
"""Keys."""
FIELDS = (
    *("task", "stop", "thread", "scratch", "tiles", "scale", "output", "totals"),
    *("key_heads", "group", "queries", "keys", "past", "window"),
    *(tensor + part for tensor in "qkv" for part in ("", "_row", "_head", "_token")),
)
"""The kernel's argument is these, as 64-bit integers. Threads count `task` up to `stop`, and `thread` up from 0."""

_UNROLL = 2
_FLUSH_DENORMALS = 0x8040
ROUNDING = 1.5 * 2**23
"""Added to a float, it leaves the nearest integer in the low bits."""
_EXP2 = {
    1: (0.693146978, 0.240222421, 0.0555073374, 0.00967151279, 0.00132647273),
    2: (0.693282928, 0.242210968, 0.0550089313),
}
"""Minimax coefficients of (2^x - 1) / x within a half of 0, by the numbers in a word."""


def tile_size(target: Target, width: int) -> int:
    """A tile's words of scratch: its queries and output, and each query's maximum, total and last key."""
    return (2 * width + 3) * target.tile


def scratch_size(target: Target, width: int, tiles: int) -> int:
    """A thread's words of scratch: a block's keys, values and scores, then the tiles."""
    return BLOCK * (2 * width + target.tile) + tiles * tile_size(target, width)


class Kernel:
    """A key head's queries are numbered token by token, so that the heads of a group share a tile."""

    def __init__(self, target: Target, width: int, stored_in_bf16: bool) -> None:
        self.target, self.width, self.stored = target, width, "i16" if stored_in_bf16 else "float"
        self.per_word = 2 if target.bf16 or target.int16 else 1
        self.columns = range(0, target.tile, target.lanes)
        self.function = f = Function(NAME)
        fields = Array(f.argument, "i64")
        self.job = job = {name: fields.load(index) for index, name in enumerate(FIELDS)}
        thread = (fields + FIELDS.index("thread")).take_ticket()
        scratch = job["tiles"] * tile_size(target, width) + scratch_size(target, width, 0)
        self.keys = self._array("scratch") + thread * scratch  # [BLOCK, width in words]
        self.values = self.keys + BLOCK * width  # [BLOCK in words, width]
        self.scores = self.values + BLOCK * width  # [BLOCK, tile]
        self.count = job["queries"] * job["group"]

        # A softmax makes many denormal numbers, and products with them are slow.
        usual, flushing = f.local("i32"), f.local("i32")
        f.call("llvm.x86.sse.stmxcsr", [usual.address])
        flushing.store(0, usual.load() | _FLUSH_DENORMALS)
        f.call("llvm.x86.sse.ldmxcsr", [flushing.address])
        with f.until(job["stop"], (fields + FIELDS.index("task")).take_ticket) as task:
            self._run(task)
        f.call("llvm.x86.sse.ldmxcsr", [usual.address])

    def _array(self, name: str, element: str = "float") -> Array:
        return Array(self.job[name].cast("inttoptr", "ptr"), element)

    def _vector(self, number: float) -> Value:
        return self.function.constant(number, "float", self.target.lanes)

    def _tile(self, index: Value) -> tuple[Array, Array, Array, Array, Array]:
        """Its queries and output, each [width, tile], and its maxima, totals and last keys, each [tile]."""
        size, width = self.target.tile, self.width
        start = self.scores + BLOCK * size + index * tile_size(self.target, width)
        output, maxima, totals, last = (start + size * at for at in (width, 2 * width, 2 * width + 1, 2 * width + 2))
        return start, output, maxima, totals, Array(last.address, "i32")

    def _token(self, name: str, head: Value, token: Value) -> Array:
        job = self.job
        offset = self.row * job[f"{name}_row"] + head * job[f"{name}_head"] + token * job[f"{name}_token"]
        return self._array(name, self.stored) + offset

    def _visible(self, first: Value, size: Value | int) -> tuple[Value, Value, Value, Value]:
        """For `size` queries: the first key that any sees and that all see, then the ends of the same two spans."""
        job = self.job
        early, late = (n // job["group"] + job["past"] + 1 for n in (first, (first + size).min(self.count) - 1))
        return (early - job["window"]).max(0), late - job["window"], late.min(job["keys"]), early.min(job["keys"])

    def _run(self, task: Value) -> None:
        f, job, size = self.function, self.job, self.target.tile
        queries = job["tiles"] * size
        tasks = (self.count + queries - 1) // queries  # of one key head
        self.row, self.head = task // tasks // job["key_heads"], task // tasks % job["key_heads"]
        first = (tasks - 1 - task % tasks) * queries  # the longest task goes first
        tiles = ((self.count - first + (size - 1)) // size).min(job["tiles"])
        with f.range(0, tiles) as tile:
            self._begin(tile, first + tile * size)
        low, _, high, _ = self._visible(first, queries)
        share = (tiles + (BLOCK - 1)) // tiles
        with f.range(low & -BLOCK, high, BLOCK) as block:
            self._pack(block, (high - block).min(BLOCK))
            with f.range(0, tiles) as tile:
                upcoming = block + BLOCK + tile * share
                with f.range(upcoming, (upcoming + share).min(high)) as key:
                    for name in "kv":
                        self._token(name, self.head, key).prefetch(self.width)
                self._attend(tile, first + tile * size, block)
        with f.range(0, tiles) as tile:
            self._finish(tile, first + tile * size)

    def _read(self, tensor: Array, index: Value | int, lanes: int = 1) -> Value:
        numbers = tensor.load(index, lanes)
        return numbers if self.stored == "float" else (numbers.cast("zext", "i32") << 16).floats()

    def _words(self, parts: list[Value]) -> Value:
        if not self.target.bf16:
            return parts[0]
        low, high = (part.bits() + 0x8000 for part in parts)
        return (low >> 16 | high & -0x10000).floats()

    def _multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        if not self.target.bf16:
            return first.intrinsic("fma", second, total)
        pairs = [words.cast("bitcast", "bfloat", 2 * words.lanes) for words in (first, second)]
        return self.function.call("llvm.x86.avx512bf16.dpbf16ps.512", [total, *pairs], total)

    def _begin(self, tile: Value, first: Value) -> None:
        """Transpose the tile's queries, scaled for a softmax in base 2. Spare lanes repeat the last query."""
        f, job, size = self.function, self.job, self.target.tile
        queries, output, maxima, totals, last = self._tile(tile)
        scale = job["scale"].cast("trunc", "i32").floats()
        with f.range(0, size) as lane:
            number = (first + lane).min(self.count - 1)
            token = number // job["group"]
            query = self._token("q", self.head * job["group"] + number % job["group"], token)
            self._pack_query(query, scale, queries + lane)
            last.store(lane, (token + job["past"]).min(job["keys"] - 1).cast("trunc", "i32"))
        with f.range(0, self.width * size, self.target.lanes) as at:
            output.store(at, self._vector(0))
        for column in self.columns:
            maxima.store(column, self._vector(-3e38))  # finite, since a query may see none of its first block
            totals.store(column, self._vector(0))

    def _pack_query(self, query: Array, scale: Value, lane: Array) -> None:
        words = self.width // self.per_word
        with self.function.range(0, words) as word:
            parts = [self._read(query, word + at) * scale for at in range(0, self.width, words)]
            lane.store(word * self.target.tile, self._words(parts))

    def _padded(self, count: Value) -> Value:
        """The keys that a loop takes, for `count` of a block's."""
        return (count + (self.target.rows - 1)) & -self.target.rows

    def _pack(self, block: Value, count: Value) -> None:
        """Copy `count` keys and values from `block` on, as words. The last is repeated to fill the rows of a loop."""
        f, width, words = self.function, self.width, self.width // self.per_word
        with f.range(0, self._padded(count), self.per_word) as index:
            tokens = [block + (index + n).min(count - 1) for n in range(self.per_word)]
            for n, token in enumerate(tokens):
                key = self._token("k", self.head, token)
                parts = [self._read(key, at, words) for at in range(0, width, words)]
                self.keys.store((index + n) * words, self._words(parts))
            parts = [self._read(self._token("v", self.head, token), 0, width) for token in tokens]
            self.values.store(index * words, self._words(parts))

    def _product(
        self,
        left: Array,
        strides: tuple[int, int],
        right: Array,
        depth: Value | int,
        firsts: Array | None = None,
        multiply_add: Callable[[Value, Value, Value], Value] | None = None,
    ) -> list[list[Value]]:
        """[rows, depth] at these strides, times [depth, tile], on top of any [rows] `firsts`. Most time goes here."""
        target, multiply_add = self.target, multiply_add or self._multiply_add
        starts = (firsts.load(row).splat(target.lanes) if firsts else self._vector(0) for row in range(target.rows))
        sums = [[Variable(start) for _ in self.columns] for start in starts]
        with self.function.range(0, depth, _UNROLL) as start:
            left, right = left + start * strides[1], right + start * target.tile
            for step in range(_UNROLL):
                vectors = [right.load(step * target.tile + column, target.lanes) for column in self.columns]
                for row, totals in enumerate(sums):
                    word = left.load(row * strides[0] + step * strides[1]).splat(target.lanes)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.set(multiply_add(word, vector, total.get()))
        return [[total.get() for total in totals] for totals in sums]

    def _exp2(self, xs: list[Value]) -> list[Value]:
        """For x up to 0, and exactly 0 from -127 down. Each step is taken for all of `xs`, to hide its latency."""
        xs = [x.max(-127) for x in xs]
        wholes = [x + ROUNDING for x in xs]
        fractions = [x - (whole - ROUNDING) for x, whole in zip(xs, wholes, strict=True)]
        highest, *others = (*reversed(_EXP2[self.per_word]), 1)
        powers = [self._vector(highest)] * len(xs)
        for coefficient in others:
            powers = [power.intrinsic("fma", x, coefficient) for power, x in zip(powers, fractions, strict=True)]
        return [(power.bits() + (whole.bits() << 23)).floats() for power, whole in zip(powers, wholes, strict=True)]

    def _attend(self, tile: Value, first: Value, block: Value) -> None:
        """One step of the online softmax: a tile's queries over one block's keys."""
        f, size, rows, lanes = self.function, self.target.tile, self.target.rows, self.target.lanes
        queries, *_, last = self._tile(tile)
        low, all_from, high, all_to = self._visible(first, size)
        with f.when((block < high) & (low < block + BLOCK)):
            count = self._padded((high - block).min(BLOCK))
            peaks = [Variable(self._lowest_peak(tile, column)) for column in self.columns]
            with f.range(0, count, rows) as key:
                for row, scores in enumerate(self._scores(queries, key)):
                    for column, score, peak in zip(self.columns, scores, peaks, strict=True):
                        self.scores.store((key + row) * size + column, score)
                        peak.set(peak.get().max(score))
            with f.when((block < all_from) | (all_to < block + count)):
                for column, peak in zip(self.columns, peaks, strict=True):
                    peak.set(self._lowest_peak(tile, column))
                    self._mask(self.scores + column, block, count, last.load(column, lanes), peak)
            self._add_values(tile, count, [peak.get() for peak in peaks])

    def _lowest_peak(self, tile: Value, column: int) -> Value:
        """The weights are relative to the highest score so far."""
        return self._tile(tile)[2].load(column, self.target.lanes)

    def _scores(self, queries: Array, key: Value) -> list[list[Value]]:
        words = self.width // self.per_word
        return self._product(self.keys + key * words, (words, 1), queries, words)

    def _add_values(self, tile: Value, count: Value, peaks: list[Value]) -> None:
        size, lanes = self.target.tile, self.target.lanes
        _, output, maxima, totals, _ = self._tile(tile)
        added = self._weigh(count, peaks)
        decays = self._exp2([maxima.load(at, lanes) - peak for at, peak in zip(self.columns, peaks, strict=True)])
        for column, peak, total, decay in zip(self.columns, peaks, added, decays, strict=True):
            maxima.store(column, peak)
            totals.store(column, totals.load(column, lanes).intrinsic("fma", decay, total))
        with self.function.range(0, self.width, self.target.rows) as feature:
            found = self._product(self.values + feature, (1, self.width), self.scores, count // self.per_word)
            for row, sums in enumerate(found):
                for column, total, decay in zip(self.columns, sums, decays, strict=True):
                    at = (feature + row) * size + column
                    output.store(at, output.load(at, lanes).intrinsic("fma", decay, total))

    def _mask(self, scores: Array, block: Value, count: Value, last: Value, peak: Variable) -> None:
        size, lanes = self.target.tile, self.target.lanes
        window = self.job["window"].cast("trunc", "i32").splat(lanes)
        with self.function.range(0, count) as key:
            distance = last - (block + key).cast("trunc", "i32").splat(lanes)
            visible = (distance.like(-1) < distance) & (distance < window)
            # A choice in place of this sum would become a masked store, which is slow on AMD.
            score = scores.load(key * size, lanes) + visible.where(self._vector(0), self._vector(-math.inf))
            scores.store(key * size, score)
            peak.set(peak.get().max(score))

    def _weigh(self, count: Value, peaks: list[Value]) -> list[Value]:
        """Overwrite the scores with the softmax's numerators, as words, and return their sums."""
        size, lanes = self.target.tile, self.target.lanes
        totals, ones = [Variable(self._vector(0)) for _ in peaks], self._words([self._vector(1)] * self.per_word)
        with self.function.range(0, count, 2) as key:
            scores, weights = self.scores + key * size, self.scores + key * (size // self.per_word)
            columns = list(zip(self.columns, peaks, strict=True))
            found = self._exp2([scores.load(row + at, lanes) - peak for at, peak in columns for row in (0, size)])
            for index, (column, total) in enumerate(zip(self.columns, totals, strict=True)):
                pair = found[2 * index : 2 * index + 2]
                for row, word in enumerate([self._words(pair)] if self.target.bf16 else pair):
                    weights.store(row * size + column, word)
                    total.set(self._multiply_add(word, ones, total.get()))
        return [total.get() for total in totals]

    def _finish(self, tile: Value, first: Value) -> None:
        """The output is [rows, tokens, heads, width], and the logs of the totals are [rows, tokens, heads]."""
        f, job, size = self.function, self.job, self.target.tile
        _, output, maxima, totals, _ = self._tile(tile)
        with f.range(0, (self.count - first).min(size)) as lane:
            token, member = (first + lane) // job["group"], (first + lane) % job["group"]
            place = ((self.row * job["queries"] + token) * job["key_heads"] + self.head) * job["group"] + member
            total = totals.load(lane)
            self._array("totals").store(place, (maxima.load(lane) + total.intrinsic("log2")) * math.log(2))
            share = total.like(1) / total
            with f.range(0, self.width) as feature:
                self._array("output").store(place * self.width + feature, output.load(feature * size + lane) * share)
