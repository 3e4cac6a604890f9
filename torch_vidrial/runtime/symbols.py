"""Numbers that record what is computed from them, for csrc/launcher/tape.h to compute again.

As with torch.SymInt, a comparison or an `int()` gives a plain value and records a guard. Unlike it,
they need neither SymPy nor Dynamo, and a plan is traced in about a millisecond.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

# In the order of tape.h's Operation, after its `constant`.
_OPERATIONS = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, min, max),
    *(operator.lt, operator.le, operator.eq, operator.ne),
)
_LARGEST_EXACT = 1 << 52


class Tape:
    def __init__(self, inputs: Sequence[int]) -> None:
        self.inputs = [Symbol(self, place, value) for place, value in enumerate(inputs)]
        self.instructions: dict[tuple[int, int, int, float], int] = {}  # with their results' places

    def place_of(self, x: Any) -> int:
        if type(x) is Symbol and x.tape is self:
            return x.place
        exact = abs(x) < _LARGEST_EXACT if type(x) in (int, bool) else type(x) is float
        if not exact or repr(x) == "-0.0":  # which, as a key, is 0.0
            raise TypeError(f"a tape cannot hold {x!r}")
        return self._place((0, 0, 0, x))

    def apply(self, operation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        value = operation(value_of(a), value_of(b))
        if type(a) is not Symbol and type(b) is not Symbol:
            return value
        if operation is operator.floordiv and type(value) is float and b != 1:
            raise TypeError("the launcher may round a quotient of floats otherwise")
        code = 1 + _OPERATIONS.index(operation)
        return Symbol(self, self._place((code, self.place_of(a), self.place_of(b), 0)), value)

    def _place(self, instruction: tuple[int, int, int, float]) -> int:
        return self.instructions.setdefault(instruction, len(self.inputs) + len(self.instructions))


def value_of(x: Any) -> Any:
    """In the traced call, with no guard."""
    return x.value if type(x) is Symbol else x


def guarded(x: Any) -> Any:
    """Its plain value. The trace then holds only where it has that value."""
    return x.value if type(x) is Symbol and x == x.value else x


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda a, b: a.tape.apply(operation, a, b), lambda b, a: b.tape.apply(operation, a, b)


def _comparison(operation: Callable[[Any, Any], bool], opposite: Callable[..., bool]) -> Any:
    def compare(tape: Tape, a: Any, b: Any) -> bool:
        if not isinstance(a, Symbol | int | float) or not isinstance(b, Symbol | int | float):
            return NotImplemented
        holds = operation(value_of(a), value_of(b))
        tape.apply(operation, a, b) if holds else tape.apply(opposite, b, a)
        return holds

    return lambda a, b: compare(a.tape, a, b), lambda b, a: compare(b.tape, a, b)


class Symbol:
    """It has no hash, so that no cache can keep it past its trace."""

    __slots__ = "place", "tape", "value"

    def __init__(self, tape: Tape, place: int, value: Any) -> None:
        self.tape, self.place, self.value = tape, place, value

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __lt__, __gt__ = _comparison(operator.lt, operator.le)
    __le__, __ge__ = _comparison(operator.le, operator.lt)
    __eq__ = _comparison(operator.eq, operator.ne)[0]

    def __neg__(self) -> Any:
        return 0 - self

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def __ceil__(self) -> "Symbol":
        rounded = -(-self // 1)
        return Symbol(self.tape, rounded.place, int(rounded.value))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(guarded(self))

    def __float__(self) -> float:
        return float(guarded(self))

    def bit_length(self) -> int:
        bits: int = self.value.bit_length()
        return bits if (1 << bits) // 2 <= self < 1 << bits else guarded(self).bit_length()
