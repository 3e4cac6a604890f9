"""Races the variations of the GEMM, and writes JSON and tables."""

import sys
from functools import partial

from harness.tables import Table, main
from ops.matmul import epilogues, experts, float32, fp8, mlp, narrow, nvfp4

TABLES = {
    "skinny": Table("skinny", narrow.SKINNY, narrow.skinny_row),
    "skinny, unchained": Table("skinny", narrow.SKINNY, partial(narrow.skinny_row, chained=False)),
    "skinny, b row-major": Table(
        "skinny", narrow.SKINNY, partial(narrow.skinny_row, row_major=True)
    ),
    "nvfp4": Table("nvfp4", nvfp4.PLAIN, nvfp4.plain_row),
    "nvfp4 activations": Table(
        "nvfp4", nvfp4.ONE_LAYER, partial(nvfp4.plain_row, quantized_a=True)
    ),
    "nvfp4, dual": Table("nvfp4", nvfp4.ONE_LAYER, nvfp4.dual_row),
    "nvfp4, grouped": Table("nvfp4", nvfp4.GROUPED, nvfp4.grouped_row),
    "dual": Table("dual", mlp.SHAPES, partial(mlp.row, train=False)),
    "dual, training": Table("dual", mlp.TRAINED, partial(mlp.row, train=True)),
    "epilogues": Table("epilogue", epilogues.SHAPES, epilogues.row),
    "epilogues, training": Table("epilogue", epilogues.TRAINED, partial(epilogues.row, train=True)),
    "grouped": Table("grouped", experts.SHAPES, partial(experts.row, weight_gradient=False)),
    "grouped, weight gradient": Table(
        "grouped", experts.SHAPES, partial(experts.row, weight_gradient=True)
    ),
    "float32": Table("float32", float32.SHAPES, partial(float32.row, precision="highest")),
    "TF32": Table("float32", float32.SHAPES, partial(float32.row, precision="high")),
    **{
        title.format(scaling): Table(suite, shapes, partial(row, scaling=scaling))
        for title, suite, shapes, row in (
            ("FP8 by {}", "fp8", fp8.SHAPES, fp8.row),
            ("FP8 by {}, unchained", "fp8", fp8.DECODE, partial(fp8.row, chained=False)),
            ("FP8 dual by {}", "fp8-dual", fp8.DUAL, fp8.dual_row),
            ("FP8 grouped by {}", "fp8-grouped", fp8.GROUPED, fp8.grouped_row),
        )
        for scaling in fp8.SCALINGS
    },
}
PEERS: tuple[str, ...] = ("cuBLAS", "torch.compile", "eager", "F.grouped_mm")
PEERS += ("_scaled_mm", "_scaled_grouped_mm", "fast_accum")


if __name__ == "__main__":
    sys.exit(main("gemm_family", __doc__, TABLES, PEERS))
