"""The forward and the backward, as chains of kernels, which take heads before length."""

from collections.abc import Sequence

from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.retention.kernels import (
    chunks,
    configs,
    ends,
    gates,
    intra_chunk,
    likely,
    repair,
)
from torch_vidrial.ops.retention.kernels.centers import find_centers
from torch_vidrial.ops.retention.kernels.chunks import Side
from torch_vidrial.ops.retention.kernels.inter_chunk import inter_chunk_part
from torch_vidrial.ops.retention.kernels.operands import operands_of
from torch_vidrial.ops.retention.kernels.scan import scan
from torch_vidrial.ops.retention.kernels.sums import chunk_sums
from torch_vidrial.ops.retention.params import Params


class Passes:
    """Of a call that is not empty."""

    def __init__(self, p: Params) -> None:
        self.p, self.deg, self.initial = p, p.deg, p.initial_state
        self.q, self.k, self.v = map(_by_head, (p.q, p.k, p.v))
        self.log_g_by_head = None if p.log_g is None else p.log_g.float().mT
        self.centers = self.starts = None
        length, size = self.q.shape[2:]
        self.queries = chunks.queries_of(
            length, size, p.deg, p.chunk_size, self.initial is not None
        )
        sizes, chunked = configs.Sizes(p.q.dtype, size, p.v.shape[3]), bool(self.queries.span)
        likely.start_compiling(
            p.q.get_device(), sizes, p.deg, chunked, p.log_g is not None, p.for_backward
        )
        self.gates = gates.summed(self.k, self.log_g_by_head, p.deg)

    def forward(self) -> tuple[Tensor, ...]:
        """The op's results."""
        q, k, v, queries = self.q, self.k, self.v, self.queries
        with_final, for_backward = self.p.return_final_state, self.p.for_backward
        final, inter = self.gates.within.new_empty((0, 0, 0, 0)), (None, None)
        if queries.span or with_final:
            self._find_centers()
            exact_from = max(queries.length - ends.TOKENS, 0)
            keys = self._keys(with_final and exact_from > 0)._replace(length=exact_from)
            chunk_states, final, _ = self._scan(
                keys, k, self._operands(keys), self.initial, with_final
            )
            if with_final:
                ends.last_keys(k, v, final, self.starts, *self.gates, exact_from)
            if queries.span:
                inter = inter_chunk_part(q, None, chunk_states, *self.gates, queries)
            del chunk_states
        if self.initial is not None:
            ends.first_queries(q, self.initial.contiguous(), *inter, self.centers, *self.gates)
        tensors = q, k, v, *inter, self.centers
        out, remainders, shifts = intra_chunk.forward(
            *tensors, *self.gates, self.deg, for_backward, queries
        )
        if (log_g := self.log_g_by_head) is not None:
            repair.forward(*tensors, out, remainders, shifts, log_g, *self.gates, self.deg, queries)
        return out.transpose(1, 2), final, remainders.transpose(1, 2), shifts

    def backward(
        self,
        out: Tensor,
        remainders: Tensor,
        shifts: Tensor,
        d_out: Tensor,
        d_final: Tensor | None,
        wanted: Sequence[str],
    ) -> dict[str, Tensor]:
        """At least the `wanted` gradients. The states are computed again."""
        q, k, queries, keys = self.q, self.k, self.queries, self._keys(d_final is not None)
        d_out, out, remainders = map(_by_head, (d_out, out, remainders))
        if queries.span or keys.span:
            self._find_centers()
        of_queries, statistics = operands_of(
            d_out, out, remainders, shifts, self.centers, self.starts, *self.gates, queries
        )
        of_keys, found, flows, chunk_states, through = self._operands(keys), {}, [], None, None

        def intra_chunk_pass(
            side: Side, heads: Tensor | None, values: Tensor | None, inter_flows: Tensor | None
        ) -> list[Tensor]:
            tensors = q, k, self.v, d_out, statistics, heads, values
            results = intra_chunk.backward(*tensors, *self.gates, self.deg, side)
            if (log_g := self.log_g_by_head) is not None:
                repair.backward(*tensors, inter_flows, *results, log_g, *self.gates, self.deg, side)
            flows.append(gates.Flows(side, results[2], inter_flows))
            return [x.transpose(1, 2) for x in results[:2]]

        if "q" in wanted or "log_g" in wanted:
            inter_q = inter_flows = None
            if queries.span:
                chunk_states = self._scan(self._keys(False), k, of_keys, self.initial, False)[0]
                inter_q, inter_flows = inter_chunk_part(
                    q, of_queries, chunk_states, *self.gates, queries
                )
            found["q"], _ = intra_chunk_pass(queries, inter_q, None, inter_flows)
            del inter_q

        inter_k = inter_v = inter_flows = None
        if keys.span or "initial_state" in wanted:
            forward = chunk_states if "log_g" in wanted else None
            chunk_states, found["initial_state"], shares = self._scan(
                queries, q, of_queries, d_final, "initial_state" in wanted, forward
            )
            through = None if forward is None else shares.sum(-1).unflatten(0, k.shape[:2])
            del forward, of_queries
        if any(name in wanted for name in ("k", "v", "log_g")):
            if keys.span:
                inter_k, inter_flows = inter_chunk_part(k, of_keys, chunk_states, *self.gates, keys)
                inter_v = inter_chunk_part(k, None, chunk_states, *self.gates, keys)[0]
            del chunk_states, of_keys
            found["k"], found["v"] = intra_chunk_pass(keys, inter_k, inter_v, inter_flows)
        if self.p.log_g is not None and "log_g" in wanted:
            found["log_g"] = gates.gradient(self.p.log_g, self.deg, flows[0], flows[1], through)
        return found

    def _keys(self, whole: bool) -> Side:
        return self.queries._replace(keys=True, whole=whole)

    def _operands(self, keys: Side) -> Tensor | None:
        tensors = self.v, None, None, None, self.centers, self.starts, *self.gates
        return operands_of(*tensors, keys)[0] if keys.span else None

    def _find_centers(self) -> None:
        """Only a call that has states needs them."""
        tensors = self.k, self.v, self.log_g_by_head, self.initial, *self.gates
        self.centers, self.starts = find_centers(*tensors, self._keys(True))

    def _scan(
        self, side: Side, x: Tensor, operands: Tensor | None, start: Tensor | None, with_end: bool,
        forward: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        sums = chunk_sums(x, operands, self.starts, self.k.shape[1], side) if side.span else None
        tensors = sums, start, forward, self.centers, self.starts, *self.gates
        found: tuple[Tensor, Tensor, Tensor] = scan(*tensors, self.k.shape[3], with_end, side)
        return found


def _by_head(tokens: Tensor) -> Tensor:
    return jit.aligned(tokens).transpose(1, 2)  # once, and not by the launcher for each kernel
