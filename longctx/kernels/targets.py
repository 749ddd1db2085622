"""The instruction sets that the attention kernel is written for, and which of them this CPU has."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from longctx.kernels import jit


@dataclass(frozen=True)
class Target:
    """An instruction set. The innermost loop keeps `vectors` by `rows` sums in registers."""

    name: str
    features: tuple[str, ...]
    lanes: int
    vectors: int
    rows: int
    bf16: bool = False
    int16: bool = False
    int8: bool = False

    @property
    def tile(self) -> int:
        """Queries."""
        return self.lanes * self.vectors

    @property
    def vnni(self) -> bool:
        return "avx512vnni" in self.features


_AVX512 = ("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX2 = Target("AVX2", ("avx2", "fma"), lanes=8, vectors=3, rows=4)
AVX2_INT16 = Target("AVX2 int16", AVX2.features, lanes=8, vectors=2, rows=4, int16=True)
AVX2_INT8 = replace(AVX2_INT16, name="AVX2 int8", int8=True)
AVX512 = Target("AVX-512", _AVX512, lanes=16, vectors=3, rows=8)
AVX512_BF16 = Target("AVX512-BF16", (*_AVX512, "avx512bf16"), lanes=16, vectors=3, rows=8, bf16=True)
VNNI_INT16 = Target("AVX512-VNNI int16", (*_AVX512, "avx512vnni"), lanes=16, vectors=3, rows=8, int16=True)
VNNI_INT8 = replace(VNNI_INT16, name="AVX512-VNNI int8", vectors=2, int8=True)


@functools.cache
def is_amd() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "AuthenticAMD" in description.read_text()


def available() -> list[Target]:
    """The fastest first, but for the integer kernels, which have to be asked for."""
    features = frozenset() if jit.obstacle() else jit.host_features()
    every = (AVX512_BF16, AVX512, AVX2, AVX2_INT16, AVX2_INT8, VNNI_INT16, VNNI_INT8)
    return [target for target in every if features.issuperset(target.features)]


def fastest(bf16: bool = False) -> Target | None:
    """With `bf16` it may round to that. Only on AMD's CPUs is the bf16 dot product known to be faster than fp32."""
    return next((target for target in available() if not target.bf16 or (bf16 and is_amd())), None)


def prefers_int16() -> bool:
    """Only on AMD's CPUs without AVX-512 is the integer kernel known to be faster than fp32."""
    return is_amd() and fastest() is AVX2


def in_integers(int8: bool = False) -> Target | None:
    """The kernel for a caller who asks for integers, if this CPU is one that they suit."""
    if VNNI_INT16 in available():
        return VNNI_INT8 if int8 else VNNI_INT16
    return (AVX2_INT8 if int8 else AVX2_INT16) if prefers_int16() else None
