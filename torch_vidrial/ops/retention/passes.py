"""The forward and the backward, as chains of kernels, which take heads before length."""

from dataclasses import dataclass

from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.retention import chunks, ends, gates, near, repair
from torch_vidrial.ops.retention.centers import find_centers
from torch_vidrial.ops.retention.chunks import Side
from torch_vidrial.ops.retention.far import far_part
from torch_vidrial.ops.retention.operands import operands_of
from torch_vidrial.ops.retention.scan import scan
from torch_vidrial.ops.retention.sums import chunk_sums


@dataclass
class Passes:
    """It takes the op's inputs, which must not be empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_g: Tensor | None
    initial: Tensor | None
    deg: int
    chunk_size: int | None

    def __post_init__(self) -> None:
        self.q, self.k, self.v = map(_by_head, (self.q, self.k, self.v))
        length, size = self.q.shape[2:]
        self.log_g_by_head = None if self.log_g is None else self.log_g.float().mT
        self.gates = gates.summed(self.k, self.log_g_by_head, self.deg)
        self.centers = self.starts = None
        self.queries = chunks.queries_of(
            length, size, self.deg, self.chunk_size, self.initial is not None
        )

    def forward(self, with_final: bool, for_backward: bool) -> tuple[Tensor, ...]:
        """The op's results."""
        q, k, v, queries = self.q, self.k, self.v, self.queries
        final, far = self.gates.within.new_empty((0, 0, 0, 0)), (None, None)
        if queries.span or with_final:
            self._find_centers()
            exact_from = max(queries.length - ends.TOKENS, 0)
            keys = self._keys(with_final and exact_from > 0)._replace(length=exact_from)
            met, final, _ = self._scan(keys, k, self._operands(keys), self.initial, with_final)
            if with_final:
                ends.last_keys(k, v, final, self.starts, *self.gates, exact_from)
            if queries.span:
                far = far_part(q, None, met, *self.gates, *queries)
            del met
        if self.initial is not None:
            ends.first_queries(q, self.initial.contiguous(), *far, self.centers, *self.gates)
        tensors = q, k, v, *far, self.centers
        out, remainders, shifts = near.forward(
            *tensors, *self.gates, self.deg, for_backward, *queries
        )
        if (log_g := self.log_g_by_head) is not None:
            repair.forward(
                *tensors, out, remainders, shifts, log_g, *self.gates, self.deg, *queries
            )
        return out.transpose(1, 2), final, remainders.transpose(1, 2), shifts

    def backward(
        self,
        out: Tensor,
        remainders: Tensor,
        shifts: Tensor,
        d_out: Tensor,
        d_final: Tensor | None,
        wanted: str,
    ) -> dict[str, Tensor]:
        """At least the `wanted` gradients, of "qkvgs". The states are computed again."""
        q, k, queries, keys = self.q, self.k, self.queries, self._keys(d_final is not None)
        d_out, out, remainders = map(_by_head, (d_out, out, remainders))
        if queries.span or keys.span:
            self._find_centers()
        of_queries, statistics = operands_of(
            d_out, out, remainders, shifts, self.centers, self.starts, *self.gates, *queries
        )
        of_keys, found, flows, met, through = self._operands(keys), {}, [], None, None

        def near_pass(
            side: Side, heads: Tensor | None, values: Tensor | None, far_flows: Tensor | None
        ) -> list[Tensor]:
            tensors = q, k, self.v, d_out, statistics, heads, values
            results = near.backward(*tensors, *self.gates, self.deg, *side)
            if (log_g := self.log_g_by_head) is not None:
                repair.backward(*tensors, far_flows, *results, log_g, *self.gates, self.deg, *side)
            flows.append(gates.Flows(side, results[2], far_flows))
            return [x.transpose(1, 2) for x in results[:2]]

        if "q" in wanted or "g" in wanted:
            far_q = far_flows = None
            if queries.span:
                met = self._scan(self._keys(False), k, of_keys, self.initial, False)[0]
                far_q, far_flows = far_part(q, of_queries, met, *self.gates, *queries)
            found["q"], _ = near_pass(queries, far_q, None, far_flows)
            del far_q

        far_k = far_v = far_flows = None
        if keys.span or "s" in wanted:
            forward = met if "g" in wanted else None
            met, found["s"], shares = self._scan(
                queries, q, of_queries, d_final, "s" in wanted, forward
            )
            through = None if forward is None else shares.sum(-1).unflatten(0, k.shape[:2])
            del forward, of_queries
        if any(name in wanted for name in "kvg"):
            if keys.span:
                far_k, far_flows = far_part(k, of_keys, met, *self.gates, *keys)
                far_v = far_part(k, None, met, *self.gates, *keys)[0]
            del met, of_keys
            found["k"], found["v"] = near_pass(keys, far_k, far_v, far_flows)
        if self.log_g is not None and "g" in wanted:
            found["g"] = gates.gradient(self.log_g, self.deg, flows[0], flows[1], through)
        return found

    def _keys(self, whole: bool) -> Side:
        return self.queries._replace(keys=True, whole=whole)

    def _operands(self, keys: Side) -> Tensor | None:
        tensors = self.v, None, None, None, self.centers, self.starts, *self.gates
        return operands_of(*tensors, *keys)[0] if keys.span else None

    def _find_centers(self) -> None:
        """Only a call that has states needs them."""
        tensors = self.k, self.v, self.log_g_by_head, self.initial, *self.gates
        self.centers, self.starts = find_centers(*tensors, *self._keys(True))

    def _scan(
        self, side: Side, x: Tensor, operands: Tensor | None, start: Tensor | None, with_end: bool,
        forward: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        sums = chunk_sums(x, operands, self.starts, self.k.shape[1], *side) if side.span else None
        tensors = sums, start, forward, self.centers, self.starts, *self.gates
        found: tuple[Tensor, Tensor, Tensor] = scan(*tensors, self.k.shape[3], with_end, *side)
        return found


def _by_head(tokens: Tensor) -> Tensor:
    return jit.aligned(tokens).transpose(1, 2)  # once, and not by the launcher for each kernel
