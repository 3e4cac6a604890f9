"""From the mods of a call to the types and the arguments of their policies."""

import functools
from typing import Any

from torch_vidrial.jit.program import CppType
from torch_vidrial.ops.attention.mods import Mods
from torch_vidrial.tracing import printer


@functools.lru_cache(1024)
def _score_mod(function: CppType) -> CppType:
    alias = "using ScoreMod = attention::TracedScoreMod<Function>;"
    return CppType("ScoreMod", function.header, f"{function.definition}\n{alias}")


def spec_fields(mods: Mods, precise: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {} if mods.mask is None else {"mask_mod": printer.struct(mods.mask)}
    if mods.score is not None:
        graph = mods.score.graph
        own = (
            CppType(mods.struct, mods.header)
            if mods.header
            else _score_mod(printer.struct(mods.score, precise=precise))
        )
        linear = graph.derivative is None or not graph.dependencies[graph.derivative]
        fields |= {"score_mod": own, "linear": linear}
    return fields


def score_arguments(mods: Mods) -> tuple[Any, ...]:
    every = () if mods.score is None else printer.arguments(mods.score)
    return every[: mods.arguments] if mods.header else every


def mask_arguments(mods: Mods) -> tuple[Any, ...]:
    return () if mods.mask is None else printer.arguments(mods.mask)
