"""The parameters of the NVFP4 ops, and their validation. Scales of blocks are passed as bytes."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.matmul import activations
from torch_vidrial.ops.matmul.params import check_activation, check_result_dtype, sums_dtype
from torch_vidrial.runtime.roles import Role
from torch_vidrial.tracing import Traced

BLOCK = 16
Weight = tuple[Tensor, Tensor, Tensor]  # codes, scales and global scale


class Product(NamedTuple):
    """Any of the products, as the kernels and the reference take it."""

    a: Tensor
    weights: tuple[Weight, ...]  # the gate and the other one, if there is an activation
    a_global_scale: Tensor | None = None  # for each row
    offs: Tensor | None = None
    bias: Tensor | None = None
    float_output: bool = False
    activation: Traced | None = None

    @property
    def lines(self) -> int:
        """The rows of a weight."""
        return self.weights[0][0].shape[-2]

    @property
    def experts(self) -> int:
        return 1 if self.offs is None else self.offs.shape[0]

    @property
    def out_dtype(self) -> torch.dtype:
        return sums_dtype(self.a) if self.float_output else self.a.dtype

    def new_result(self) -> Tensor:
        return self.a.new_empty((self.a.shape[0], self.lines), dtype=self.out_dtype)


class Params(NamedTuple):
    a: Annotated[Tensor, Role("mk", autocast=True)]
    codes: Annotated[Tensor, Role("nk")]
    scales: Annotated[Tensor, Role("nk")]
    global_scale: Tensor
    a_global_scale: Annotated[Tensor | None, Role("m")] = None
    bias: Annotated[Tensor | None, Role("n", autocast=True)] = None
    float_output: bool = False  # not a dtype, which no replay could take

    def product(self) -> Product:
        return Product(self.a, (self[1:4],), self.a_global_scale, None, *self[5:])


class GroupedParams(NamedTuple):
    a: Annotated[Tensor, Role("-k", autocast=True)]
    codes: Annotated[Tensor, Role("-nk")]
    scales: Annotated[Tensor, Role("-nk")]
    global_scale: Tensor
    offs: Tensor
    a_global_scale: Tensor | None = None
    bias: Annotated[Tensor | None, Role("-n", autocast=True)] = None
    float_output: bool = False

    def product(self) -> Product:
        return Product(self.a, (self[1:4],), self.a_global_scale, self.offs, *self[6:])


class DualParams(NamedTuple):
    a: Annotated[Tensor, Role("m-", autocast=True)]
    gate_codes: Annotated[Tensor, Role("n-")]
    gate_scales: Annotated[Tensor, Role("n-")]
    gate_global_scale: Tensor
    up_codes: Annotated[Tensor, Role("n-")]
    up_scales: Annotated[Tensor, Role("n-")]
    up_global_scale: Tensor
    a_global_scale: Annotated[Tensor | None, Role("m")] = None
    activation: str = "silu"

    def product(self) -> Product:
        traced = activations.traced(self.activation)
        return Product(self.a, (self[1:4], self[4:7]), self.a_global_scale, activation=traced)


class FusedDualParams(NamedTuple):
    """With a traced function as the activation."""

    a: Annotated[Tensor, Role("m-", autocast=True)]
    gate_codes: Annotated[Tensor, Role("n-")]
    gate_scales: Annotated[Tensor, Role("n-")]
    gate_global_scale: Tensor
    up_codes: Annotated[Tensor, Role("n-")]
    up_scales: Annotated[Tensor, Role("n-")]
    up_global_scale: Tensor
    a_global_scale: Annotated[Tensor | None, Role("m")]
    function: str
    captured: list[Tensor]
    integers: list[int]
    reals: list[float]

    def product(self) -> Product:
        traced = Traced(*self[8:])
        return Product(self.a, (self[1:4], self[4:7]), self.a_global_scale, activation=traced)


class ExpandParams(NamedTuple):
    codes: Annotated[Tensor, Role("bmk")]
    scales: Annotated[Tensor, Role("bmk")]
    float16: bool = False  # or else bfloat16

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.float16 else torch.bfloat16


def check(p: Params) -> None:
    check_quantized(p.codes, p.scales, p.global_scale, leading=())
    _check_rest(p.product())


def check_grouped(p: GroupedParams) -> None:
    check_quantized(p.codes, p.scales, p.global_scale, leading=("G",))
    live_sizes.check_integers("offs", p.offs, "codes", p.codes)
    if p.offs.shape != p.codes.shape[:1]:
        raise ValueError(
            f"offs must hold one end for each group, {tuple(p.codes.shape[:1])}, "
            f"but has shape {tuple(p.offs.shape)}"
        )
    _check_rest(p.product())


def check_dual(p: DualParams | FusedDualParams) -> None:
    check_gate_and_up(p[1:4], p[4:7])
    if isinstance(p, DualParams):
        check_activation(p.activation)
    _check_rest(p.product())
    if isinstance(p, FusedDualParams):
        if p.captured and any(hasattr(x, "placements") for x in (*p[:7], *p.captured)):
            raise TypeError("with DTensors, an activation cannot capture a tensor")
        Traced(*p[8:]).check("activation", (), p.a.device)


def check_gate_and_up(gate: Weight, up: Weight) -> None:
    check_quantized(*gate, leading=(), of="gate.")
    check_quantized(*up, leading=(), of="up.")
    live_sizes.check_device("up", up[0], "gate", gate[0])
    if gate[0].shape != up[0].shape:
        raise ValueError(
            "gate and up must have one shape, but their codes have "
            f"{tuple(gate[0].shape)} and {tuple(up[0].shape)}"
        )


def _check_rest(p: Product) -> None:
    codes = p.weights[0][0]
    check_activations(p.a, codes)
    if p.a.dim() != 2:
        raise ValueError(f"a must be a matrix here, not {tuple(p.a.shape)}")
    if (scale := p.a_global_scale) is not None:
        live_sizes.check_float32("a_global_scale", scale, "a", p.a)
        if scale.shape != p.a.shape[:1]:
            raise ValueError(
                f"a_global_scale must hold one number for each row, {tuple(p.a.shape[:1])}, "
                f"but has shape {tuple(scale.shape)}"
            )
    if p.bias is not None:
        live_sizes.check_device("bias", p.bias, "a", p.a)
        check_result_dtype("bias", p.bias.dtype, p.a)
        if p.bias.shape != (p.lines,) and p.bias.shape != codes.shape[:-1]:
            each = "" if p.offs is None else f" or {tuple(codes.shape[:-1])}"
            raise ValueError(f"bias must be ({p.lines},){each}, not {tuple(p.bias.shape)}")


def check_global_scale(scale: Tensor, first_name: str, first: Tensor, of: str = "") -> None:
    """For the matrices of `first`."""
    live_sizes.check_float32(f"{of}global_scale", scale, first_name, first)
    batch = tuple(first.shape[:-2])
    if scale.shape != batch and (scale.dim() > 1 or scale.numel() != 1):
        each = f", or one for each matrix, {batch}" if batch else ""
        raise ValueError(
            f"{of}global_scale must be one number{each}, but has shape {tuple(scale.shape)}"
        )


def check_weight(weight: Tensor) -> None:
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise TypeError(f"weight must have a float dtype of 16 bits or more, not {weight.dtype}")
    if weight.dim() < 2 or weight.shape[-1] % BLOCK:
        raise ValueError(
            f"weight must be (..., N, K) with K a multiple of {BLOCK}, not {tuple(weight.shape)}"
        )


def check_blocks(
    codes: Tensor, scales: Tensor, leading: tuple[str, ...] | None = None, of: str = ""
) -> None:
    """`leading` names the dimensions before the last two. By default there may be any."""
    live_sizes.check_device(f"{of}codes", codes, f"{of}codes", codes)
    live_sizes.check_device(f"{of}scales", scales, f"{of}codes", codes)
    if codes.dtype != torch.uint8:
        raise TypeError(f"{of}codes must be uint8 or float4_e2m1fn_x2, not {codes.dtype}")
    if scales.dtype != torch.uint8:
        raise TypeError(
            f"{of}scales must be float8_e4m3fn, or its bytes as uint8, not {scales.dtype}"
        )
    has_rank = scales.dim() >= 2 if leading is None else scales.dim() == 2 + len(leading)
    if not has_rank or codes.shape != (*scales.shape[:-1], scales.shape[-1] * BLOCK // 2):
        rows = ", ".join([*(["..."] if leading is None else leading), "N"])
        raise ValueError(
            f"{of}codes and {of}scales must be ({rows}, K / 2) and ({rows}, K / {BLOCK}), but have "
            f"shapes {tuple(codes.shape)} and {tuple(scales.shape)}"
        )


def check_quantized(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    leading: tuple[str, ...] | None = None,
    of: str = "",
) -> None:
    check_blocks(codes, scales, leading, of)
    check_global_scale(global_scale, f"{of}codes", codes, of)


def check_activations(a: Tensor, codes: Tensor) -> None:
    live_sizes.check_device("a", a, "codes", codes)
    if not a.is_floating_point() or a.element_size() < 2:
        raise TypeError(
            "a must have a floating-point dtype of 16 bits or more, or be a tv.nvfp4.Quantized "
            f"with its scales, but has {a.dtype}"
        )
    if a.dim() < 1 or a.shape[-1] != 2 * codes.shape[-1]:
        raise ValueError(
            f"a must be (..., {2 * codes.shape[-1]}), as the weight's K is, not {tuple(a.shape)}"
        )
