"""Writes one function of LLVM IR through Python's operators, so that a kernel reads like the loops that it runs."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

_BYTES = {"i16": 2, "i32": 4, "i64": 8, "float": 4}
_INSTRUCTIONS = {
    "+": ("add", "fadd"),
    "-": ("sub", "fsub"),
    "*": ("mul", "fmul"),
    "/": ("udiv", "fdiv"),
    "%": ("urem",),
    "&": ("and",),
    "|": ("or",),
    "<<": ("shl",),
    ">>": ("lshr",),
    "<": ("icmp slt", "fcmp olt"),
}


@dataclass(frozen=True)
class Value:
    """A scalar, or a vector of `lanes` elements. A Python number beside it takes its type."""

    function: "Function"
    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return _type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else self.function.constant(other, self.element, self.lanes)

    def _binary(self, symbol: str, other: "Value | float") -> "Value":
        text = f"{_INSTRUCTIONS[symbol][self.element == 'float']} {self}, {self.like(other).name}"
        return self.function.value(text, "i1" if symbol == "<" else self.element, self.lanes)

    def __add__(self, other: "Value | float") -> "Value":
        return self._binary("+", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._binary("-", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._binary("*", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._binary("/", other)

    __floordiv__ = __truediv__

    def __mod__(self, other: "Value | int") -> "Value":
        return self._binary("%", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._binary("&", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._binary("|", other)

    def __lshift__(self, other: int) -> "Value":
        return self._binary("<<", other)

    def __rshift__(self, other: int) -> "Value":
        return self._binary(">>", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._binary("<", other)

    def where(self, yes: "Value", no: "Value") -> "Value":
        return self.function.value(f"select {self}, {yes}, {no}", yes.element, yes.lanes)

    def max(self, other: "Value | float") -> "Value":
        """A NaN in `self` stays."""
        return (self < other).where(self.like(other), self)

    def min(self, other: "Value | float") -> "Value":
        return (self < other).where(self, self.like(other))

    def cast(self, how: str, element: str, lanes: int | None = None) -> "Value":
        lanes = lanes or self.lanes
        return self.function.value(f"{how} {self} to {_type(element, lanes)}", element, lanes)

    def bits(self) -> "Value":
        return self.cast("bitcast", "i32")

    def floats(self) -> "Value":
        return self.cast("bitcast", "float")

    def splat(self, lanes: int) -> "Value":
        emit, vector = self.function.value, _type(self.element, lanes)
        first = emit(f"insertelement {vector} poison, {self}, i32 0", self.element, lanes)
        return emit(f"shufflevector {first}, {first}, <{lanes} x i32> zeroinitializer", self.element, lanes)

    def joined(self, other: "Value") -> "Value":
        """One vector of both's lanes."""
        lanes = self.lanes + other.lanes
        order = ", ".join(f"i32 {lane}" for lane in range(lanes))
        return self.function.value(f"shufflevector {self}, {other}, <{lanes} x i32> <{order}>", self.element, lanes)

    def intrinsic(self, name: str, *others: "Value | float") -> "Value":
        """One of LLVM's generic functions of floats, such as `fma`."""
        suffix = f"v{self.lanes}f32" if self.lanes > 1 else "f32"
        return self.function.call(f"llvm.{name}.{suffix}", [self, *map(self.like, others)], self)

    def reduce(self, how: str) -> "Value":
        """One number from a vector of i32, by `add` or `smax`."""
        name = f"llvm.vector.reduce.{how}.v{self.lanes}i32"
        return self.function.call(name, [self], self.function.constant(0, "i32"))


@dataclass(frozen=True)
class Array:
    address: Value
    element: str

    def __add__(self, index: Value | int) -> "Array":
        emit = self.address.function.value
        return Array(emit(f"getelementptr {self.element}, {self.address}, {_index(index)}", "ptr"), self.element)

    def load(self, index: Value | int = 0, lanes: int = 1) -> Value:
        text = f"load {_type(self.element, lanes)}, {(self + index).address}, align {_BYTES[self.element]}"
        return self.address.function.value(text, self.element, lanes)

    def store(self, index: Value | int, value: Value) -> None:
        self.address.function.do(f"store {value}, {(self + index).address}, align {_BYTES[self.element]}")

    def prefetch(self, length: int) -> None:
        """Start to bring the first `length` elements into the L2 cache."""
        function = self.address.function
        for index in range(0, length, 64 // _BYTES[self.element]):
            function.call(
                "llvm.prefetch.p0", [(self + index).address, *(function.constant(n, "i32") for n in (0, 2, 1))]
            )

    def take_ticket(self) -> Value:
        """Add one to the first element atomically, and return what it was."""
        return self.address.function.value(f"atomicrmw add {self.address}, {self.element} 1 monotonic", self.element)


class Variable:
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._first, self._slot = first, first.function.local(first.element, first.lanes)
        self.set(first)

    def get(self) -> Value:
        return self._slot.load(0, self._first.lanes)

    def set(self, value: Value) -> None:
        self._slot.store(0, value)


class Function:
    """`void name(ptr argument)`."""

    def __init__(self, name: str) -> None:
        self.name, self.argument = name, Value(self, "%argument", "ptr")
        self._numbers = itertools.count()
        self._locals: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}

    def __str__(self) -> str:
        head = f'define void @{self.name}(ptr %argument) nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([head, *self._locals, *self._body, "ret void", "}", *self._declarations.values()])

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def value(self, instruction: str, element: str, lanes: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    def constant(self, number: float, element: str = "i64", lanes: int = 1) -> Value:
        text = str(number)
        if element == "float":  # LLVM wants the bits of a double that a float can hold
            text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
        return Value(self, f"splat ({element} {text})" if lanes > 1 else text, element, lanes)

    def local(self, element: str, length: int = 1) -> Array:
        name = f"%v{next(self._numbers)}"
        self._locals.append(f"{name} = alloca {_type(element, length)}")
        return Array(Value(self, name, "ptr"), element)

    def call(self, name: str, arguments: Sequence[Value], returns: Value | None = None) -> Value:
        """The result has the type of `returns`."""
        kind = returns.type if returns else "void"
        self._declarations[name] = f"declare {kind} @{name}({', '.join(each.type for each in arguments)})"
        text = f"call {kind} @{name}({', '.join(map(str, arguments))})"
        if returns:
            return self.value(text, returns.element, returns.lanes)
        self.do(text)
        return Value(self, "", "void")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = next(self._numbers)
        self.do(f"br {condition}, label %then{label}, label %after{label}\nthen{label}:")
        yield
        self.do(f"br label %after{label}\nafter{label}:")

    @contextmanager
    def until(self, stop: Value | int, draw: Callable[[], Value]) -> Iterator[Value]:
        """Loop for as long as `draw` gives a value below `stop`."""
        label = next(self._numbers)
        self.do(f"br label %test{label}\ntest{label}:")
        drawn = draw()
        self.do(f"br {drawn < stop}, label %body{label}, label %after{label}\nbody{label}:")
        yield drawn
        self.do(f"br label %test{label}\nafter{label}:")

    @contextmanager
    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        counter = Variable(self.constant(0).like(start))
        with self.until(stop, counter.get) as index:
            yield index
            counter.set(index + step)


def _type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes > 1 else element


def _index(index: Value | int) -> str:
    return str(index) if isinstance(index, Value) else f"i64 {index}"
