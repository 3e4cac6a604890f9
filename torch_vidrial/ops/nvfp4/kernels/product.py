"""Activations of 16 bits times NVFP4 weights, which the kernel expands in registers."""

from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops import built_in
from torch_vidrial.ops.matmul.kernels import narrow_configs, planning
from torch_vidrial.ops.nvfp4 import reference
from torch_vidrial.ops.nvfp4.kernels import arguments, cases, configs
from torch_vidrial.ops.nvfp4.params import Product
from torch_vidrial.tracing import printer

_COLS = (8, 16, 32, 64, 128)


def _tile_cols(p: Product) -> int:
    """Groups vary about their mean, and a second tile costs more than 16 columns in place of 8."""
    mean = -(-p.a.shape[0] // p.experts)
    has_room = p.experts > 1 and 4 < mean <= 8
    return 16 if has_room else narrow_configs.tile_cols(mean, _COLS)


@built_in.kernel(
    "nvfp4_matmul",
    "nvfp4/matmul.cuh",
    "nvfp4::Matmul",
    **configs.OPTIONS,
    reference=reference.product,
    scaled_by=("a",),
    example=built_in.example_of(cases.example),
    cases=cases.CASES,
    peers={},
)
def product(p: Product) -> Call[Tensor]:
    (tokens, depth), lines, out = p.a.shape, p.lines, p.new_result()
    if call := planning.without_launch(out, p.a, min(p.experts, 1), lines, tokens, depth):
        if depth == 0 and not call.unsupported:  # there is still a bias, or a function of zeros
            out.copy_(reference.product(p))
        return call

    cols = _tile_cols(p)
    col_tiles = -(-tokens // cols) + p.experts - 1
    if not narrow_configs.can_number_its_steps(len(p.weights), lines, col_tiles, depth):
        return Call(out, unsupported="its tiles have over 2^29 steps")
    weights = [planning.as_stored(x, False) for weight in p.weights for x in weight[:2]]
    passed = (
        *(p.a, *weights, *(() if p.activation else (None,)), out[None]),
        *arguments.global_scales(p),
        *(printer.arguments(p.activation) if p.activation else (arguments.biases(p),)),
        *(p.offs, p.experts, tokens, lines, depth),
        *narrow_configs.new_scratch(out, configs.most_mma_m(cols) * cols),
    )
    spec = configs.Spec(p.a.dtype, cols, **arguments.spec_fields(p))
    return Call(out, spec, passed, planning.every_multiprocessor, arguments.sizes(p))
