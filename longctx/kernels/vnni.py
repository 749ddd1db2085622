"""The two integer kernels for AVX512-VNNI, which adds a word's products to a 32-bit sum in one instruction.

So they need neither Winograd's cross terms nor room in a 16-bit sum, and their bytes take the whole range.
"""

from longctx.kernels.faint import MANTISSA, TWO_LINES, FaintKernel, byte_word, rough_exp2
from longctx.kernels.flash import BLOCK
from longctx.kernels.integer import SMALLEST_UNIT, IntegerKernel, magnitudes
from longctx.kernels.ir import Array, Value, Variable

_LARGEST_WEIGHT = 252
"""`rough_exp2` may be 0.8% over, and that still fits in a byte."""


def _accumulate(instruction: str, first: Value, second: Value, total: Value) -> Value:
    words = [each.bits() for each in (total, first, second)]
    return first.function.call(f"llvm.x86.avx512.{instruction}.512", words, words[0]).floats()


def _add_halves(first: Value, second: Value, total: Value) -> Value:
    return _accumulate("vpdpwssd", first, second, total)


class VnniKernel(IntegerKernel):
    def _dot(self, first: Value, second: Value) -> Value:
        first, second = (each.cast("bitcast", "float", self.target.lanes) for each in (first, second))
        return _add_halves(first, second, self._vector(0)).bits()

    def _integer_product(
        self, left: Array, strides: tuple[int, int], right: Array, depth: int, apart: int, firsts: list[list[Value]]
    ) -> list[list[Value]]:
        found = self._product(left, strides, right, depth, multiply_add=_add_halves)
        return [[total.bits().cast("sitofp", "float") for total in totals] for totals in found]


class FaintVnniKernel(VnniKernel, FaintKernel):
    query_limits = key_limits = (127, 436)

    def _multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        return _accumulate("vpdpbusd", second, first, total)

    def _sum_word(self, low: Value, high: Value) -> Value:
        return low + high

    def _total(self, sums: Value) -> Value:
        return sums.bits().cast("sitofp", "float")

    def _value_unit(self, block: Value, count: Value, feature: int, lanes: int) -> Value:
        largest = Variable(self.function.constant(0, "i32", lanes))
        with self.function.range(0, BLOCK) as index:
            largest.set(largest.get().max(magnitudes(self._value(block, count, index, feature, lanes))))
        return largest.get().floats().max(SMALLEST_UNIT) * (1 / 127)

    def _byte_weights(self, scores: Array, slope: Value, shift: Value) -> tuple[Value, Value]:
        size, lanes, factor = self.target.tile, self.target.lanes, _LARGEST_WEIGHT / TWO_LINES
        total = Variable(self._vector(0))
        with self.function.range(0, BLOCK, 4) as key:
            logits = [scores.load((key + n) * size, lanes).intrinsic("fma", slope, shift) for n in range(4)]
            a, b, c, d = weights = list(map(rough_exp2, logits))
            total.set(total.get() + ((a + b) + (c + d)))
            parts = [weight.intrinsic("fma", factor, MANTISSA).bits() for weight in weights]
            scores.store(key * (size // 4), byte_word(parts).floats())
        return total.get() * (1 / TWO_LINES), self._vector(1 / _LARGEST_WEIGHT)
