"""From a recording to a graph. PyTorch traces the steps, decomposes and differentiates them."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_vidrial import _torch_compat
from torch_vidrial.jit.call import tensors_in
from torch_vidrial.tracing import recorder
from torch_vidrial.tracing.graph import DTYPES, Graph, Node, Traced
from torch_vidrial.tracing.primitives import COMPARISONS, PRIMITIVES
from torch_vidrial.tracing.recorder import Recording, Step

T = TypeVar("T")
aten = torch.ops.aten
# On one element, these change nothing.
_IDENTITIES = {
    *("alias", "broadcast_in_dim", "clone", "collapse_view", "detach", "expand", "split_dim"),
    *("squeeze", "sum", "view", "view_of", "device_put"),
}
_FILLS = {"full": 1, "full_like": 1, "fill": 1, "scalar_tensor": 0}  # where each has its value
_tracing = threading.Lock()  # make_fx has global state


class _Refused(Exception):
    """With the number of a step, and the reason."""


def traced(recording: Recording, result: Any, dtype: torch.dtype) -> Traced:
    """`result` is converted to a float32 `dtype`, but must itself be a bool for a bool one."""
    last, floating = recording.step_of(result), dtype.is_floating_point
    arguments = tuple(recording.steps), last, dtype, floating and torch.is_grad_enabled()
    text = _explained(recording, lambda: _text_of(*arguments, len(recording.tensors)))
    tensors = [x if floating else x.detach() for x in recording.tensors]
    return Traced(text, tensors, recording.integers, recording.reals)


def dtype_of(recording: Recording, step: int) -> torch.dtype:
    return _explained(recording, lambda: _last_dtype(tuple(recording.steps[: step + 1])))


def _explained(recording: Recording, function: Callable[[], T]) -> T:
    try:
        return function()
    except _Refused as refusal:
        step, reason = refusal.args
        raise recorder.error_at(recording.lines[step], recording.what, reason) from None


def _isolated(function: Callable[[], T]) -> T:
    """A new thread has none of the caller's modes, transforms, hooks or autocast."""
    _torch_compat.prepare_to_trace_on_a_thread()
    with _tracing, ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@functools.lru_cache(1024)
def _last_dtype(steps: tuple[Step, ...]) -> torch.dtype:
    return _isolated(lambda: _Translation(steps).values[-1].dtype)


@functools.lru_cache(1024)
def _text_of(
    steps: tuple[Step, ...], last: int, dtype: torch.dtype, differentiate: bool, tensors: int
) -> str:
    return _isolated(lambda: _Translation(steps).graph(last, dtype, differentiate, tensors).text())


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """PyTorch's own decomposition would hide the result's range."""
    for limit, bound in (low, torch.maximum), (high, torch.minimum):
        if limit is not None:
            scalar = not isinstance(limit, Tensor)
            x = bound(
                x, x.new_full((), limit, dtype=torch.result_type(x, limit)) if scalar else limit
            )
    return x


@functools.cache
def _decompositions() -> dict[Any, Any]:
    usual = _torch_compat.decompositions()

    def floor_divide(a: Tensor, b: Any) -> Any:
        floating = torch.result_type(a, b).is_floating_point
        return usual[aten.floor_divide.default](a, b) if floating else NotImplemented

    def div(a: Tensor, b: Any, rounding_mode: str | None = None) -> Any:
        if rounding_mode == "floor":
            return torch.floor_divide(a, b)
        return usual[aten.div.Tensor_mode](a, b, rounding_mode=rounding_mode)

    kept = (aten.full, aten.scalar_tensor)
    return {op: f for op, f in usual.items() if getattr(op, "overloadpacket", op) not in kept} | {
        aten.floor_divide.default: floor_divide,
        aten.div.Tensor_mode: div,
        **dict.fromkeys((aten.__lshift__.Scalar, aten.__lshift__.Tensor), torch.bitwise_left_shift),
        **dict.fromkeys(
            (aten.__rshift__.Scalar, aten.__rshift__.Tensor), torch.bitwise_right_shift
        ),
        **dict.fromkeys((aten.clamp.default, aten.clamp.Tensor), _clamp),
        **dict.fromkeys((aten.clamp_min.default, aten.clamp_min.Tensor), _clamp),
        **dict.fromkeys(
            (aten.clamp_max.default, aten.clamp_max.Tensor), lambda x, high: _clamp(x, None, high)
        ),
    }


def _empty(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _literal(kind: Any, value: Any) -> Any:
    return float(value) if kind is float else value


class _Translation:
    """Values have one dimension, and numbers none, so that dtypes are promoted as in PyTorch."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._nodes: list[Node] = []
        self._places: dict[tuple[Node, str], int] = {}
        self.values: list[Tensor] = []
        for place, step in enumerate(steps):
            self.values.append(
                self._source(place) if _is_source(step) else self._run(place, self.values)
            )

    def graph(self, last: int, dtype: torch.dtype, differentiate: bool, tensors: int) -> Graph:
        steps = self._steps
        if dtype == torch.bool and self.values[last].dtype != dtype:
            raise _Refused(last, f"must return a bool, not {self.values[last].dtype}")
        places: list[int] = []
        for place, step in enumerate(steps):
            if _is_source(step):
                places.append(self._source_node(place, places))
            else:
                places += self._traced(
                    place, places, functools.partial(self._run, place), _operands(step)
                )
        value, derivative, partials = self._converted(places[last], dtype), None, []
        if differentiate:
            loads = [p for p, step in enumerate(steps) if step[0] == "load" and step[3]]
            found = self._all_derivatives(last, places, loads)
            derivative = found.get(0, self._constant(0.0, dtype))
            pairs: dict[int, int] = {}
            for load in filter(found.__contains__, loads):  # equal loads are one node
                own = self._converted(found[load], dtype)
                earlier = pairs.get(places[load])
                pairs[places[load]] = (
                    own if earlier is None else self._node("add", dtype, earlier, own)
                )
            partials = list(pairs.items())
        inputs = "".join(step[2] for step in steps if step[0] == "input")
        integers = tuple(step[2] for step in steps if step[0] == "integer")
        reals = sum(step[0] == "real" for step in steps)
        nodes = tuple(self._nodes)
        return Graph(inputs, nodes, value, derivative, tuple(partials), tensors, integers, reals)

    def _all_derivatives(self, last: int, places: list[int], loads: list[int]) -> dict[int, int]:
        """By the float32 input and the loads that need gradients."""
        steps = self._steps
        calls = [p for p in range(last + 1) if not _is_source(steps[p])]
        leaves = [0] * (steps[0] == ("input", 0, "f")) + loads
        try:
            return self._derivatives(calls, last, leaves, places)
        except _Refused:
            for place in calls:  # alone, to find the one that is to blame
                reals = [p for p in _operands(steps[place]) if self.values[p].is_floating_point()]
                self._derivatives([place], place, reals, places)
            raise

    def _derivatives(
        self, calls: list[int], last: int, leaves: list[int], places: list[int]
    ) -> dict[int, int]:
        found: dict[int, Tensor] = {}

        def derivatives(given: dict[int, Tensor]) -> list[Tensor]:
            values = given | {p: given[p].requires_grad_() for p in leaves}
            for place in calls:
                values[place] = self._run(place, values)
            if values[last].requires_grad:
                seed, inputs = torch.ones_like(values[last]), [values[p] for p in leaves]
                try:
                    every = torch.autograd.grad(values[last], inputs, seed, allow_unused=True)
                except RuntimeError as error:
                    raise _Refused(last, f"cannot be differentiated: {error}") from error
                found.update({p: x for p, x in zip(leaves, every, strict=True) if x is not None})
            return list(found.values())

        operands = {last, *leaves}.union(*(_operands(self._steps[p]) for p in calls)) - {*calls}
        nodes = self._traced(last, places, derivatives, sorted(operands), "the derivative of ")
        return dict(zip(found, nodes, strict=True))

    def _source(self, place: int) -> Tensor:
        source, *facts = self._steps[place]
        if source == "input":
            return _empty(1, torch.float32 if facts[1] == "f" else torch.int64)
        if source == "load":
            for index in facts[3]:
                if (dtype := self.values[index].dtype) not in (torch.int32, torch.int64):
                    raise _Refused(place, f"needs int32 or int64 indices, not {dtype}")
            wide = torch.promote_types(facts[1], torch.float32)
            return _empty(1, wide if facts[1].is_floating_point else facts[1])
        kind = facts[0][0] if source == "constant" else float if source == "real" else int
        dtype = {bool: torch.bool, int: torch.int64, float: torch.float32}[kind]
        if kind is float:  # it has the precision of the values that it meets
            user = next((s for s in self._steps[place:] if place in _operands(s)), ("",))
            met = [self.values[p].dtype for p in _operands(user) if p < place]
            dtype = torch.float64 if torch.float64 in met else dtype
        return _empty((), dtype)

    def _source_node(self, place: int, places: Sequence[int]) -> int:
        (source, number, *facts), dtype = self._steps[place], self.values[place].dtype
        if source == "constant":
            return self._constant(_literal(*number), dtype)
        indices = [places[index] for index in facts[2]] if source == "load" else []
        return self._node(source, dtype, *indices, number=number)

    def _run(self, place: int, values: Any) -> Tensor:
        def decoded(x: Any, key: str = "") -> Any:
            if isinstance(x, int):
                return values[x]
            if x[0] is tuple:
                return [decoded(item) for item in x[1]]
            is_device = isinstance(x[1], torch.device) or str(x[1]).startswith(("cpu", "cuda"))
            return "meta" if is_device or (key == "device" and x[1] is not None) else _literal(*x)

        function, args, named = self._steps[place]
        try:
            result = function(*map(decoded, args), **{key: decoded(x, key) for key, x in named})
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise _Refused(place, f"fails in {function.__name__}: {error}") from error
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise _Refused(place, f"works on scalars, and {function.__name__} does not give one")
        return result

    def _traced(
        self,
        place: int,
        places: Sequence[int],
        function: Callable[[Any], Any],
        operands: Sequence[int],
        prefix: str = "",
    ) -> list[int]:
        """The nodes of the results of a function of some steps' values."""
        from torch.fx.experimental.proxy_tensor import make_fx  # which is slow to import

        operands = list(dict.fromkeys(operands))

        def flat(*values: Tensor) -> list[Tensor]:
            return tensors_in(function(dict(zip(operands, values, strict=True))))

        module = make_fx(flat, _decompositions())(*(self.values[p].detach() for p in operands))
        module.graph.eliminate_dead_code()
        given = iter(operands)
        found: dict[torch.fx.Node, int] = {}
        for node in module.graph.nodes:
            if node.op == "output":
                return [found[x] for x in node.args[0]]
            own = places[next(given)] if node.op == "placeholder" else self._primitive(node, found)
            if own is None:
                name = getattr(self._steps[place][0], "__name__", "its result")
                raise _Refused(place, f"cannot be translated: {prefix}{name} needs {node.target}")
            found[node] = own
        raise AssertionError("a graph ends with its output")

    def _primitive(self, node: torch.fx.Node, found: dict[torch.fx.Node, int]) -> int | None:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        value: Any = node.meta.get("val")
        args: Any = node.args
        if (
            not isinstance(value, Tensor)
            or value.numel() != 1
            or value.dtype not in DTYPES.values()
        ):
            return None
        if name in _IDENTITIES:
            return self._converted(found[args[0]], value.dtype)
        if name == "copy_":  # later nodes use this one in place of its first operand
            return self._converted(found[args[1]], value.dtype)
        if name in _FILLS:
            return self._constant(args[_FILLS[name]], value.dtype)
        if name.startswith("empty"):  # which is only ever filled
            return self._constant(0, value.dtype)
        of_bits = name.startswith(("bitwise", "shift"))
        if name not in PRIMITIVES or (of_bits and value.is_floating_point()):
            return None
        if name == "convert_element_type":
            return self._converted(found[args[0]], value.dtype)
        tests = name in (*COMPARISONS, "isfinite", "signbit")
        common = node.all_input_nodes[0].meta["val"].dtype if tests else value.dtype
        dtypes = [torch.bool if (name, i) == ("where", 0) else common for i in range(len(args))]
        operands = [
            self._converted(found[x], dtype) if x in found else self._constant(x, dtype)
            for x, dtype in zip(args, dtypes, strict=True)
        ]
        one = self._places.get((Node("constant", common, (), 1), repr(1.0)))
        if name == "mul" and one in operands:  # as a derivative starts
            return operands[1 - operands.index(one)]
        return self._node(name, value.dtype, *operands)

    def _converted(self, place: int, dtype: torch.dtype) -> int:
        if self._nodes[place].dtype == dtype:
            return place
        return self._node("convert_element_type", dtype, place)

    def _constant(self, value: Any, dtype: torch.dtype) -> int:
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return self._node("constant", dtype, number=exact.to(dtype).item())

    def _node(self, op: str, dtype: torch.dtype, *operands: int, number: Any = 0) -> int:
        """Equal nodes are one. The `repr` keeps 0.0 and -0.0 apart."""
        key = Node(op, dtype, operands, number), repr(number)
        if key not in self._places:
            self._places[key] = len(self._nodes)
            self._nodes.append(key[0])
        return self._places[key]


def _is_source(step: Step) -> bool:
    return isinstance(step[0], str)


def _operands(step: Step) -> list[int]:
    def within(x: Any) -> list[int]:
        if isinstance(x, int):
            return [x]
        return [p for item in x[1] for p in within(item)] if x[0] is tuple else []

    if _is_source(step):
        return []
    return [p for x in (*step[1], *(x for _, x in step[2])) for p in within(x)]
