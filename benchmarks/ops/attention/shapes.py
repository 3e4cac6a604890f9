"""The shapes of the attention benchmark, as arguments of the op's example."""

from typing import Any

Shape = dict[str, Any]
IN_BETWEEN = "in between"


def _shape(batch: int, heads: int, length: int, head_size: int, **more: Any) -> Shape:
    return {"batch": batch, "heads": heads, "length": length, "head_size": head_size, **more}


SUITES: dict[str, dict[str, Shape]] = {
    # 16,384 tokens, and heads x head size = 2,048.
    "grid": {
        f"d{size} n{length} {'causal' if causal else 'full'}": _shape(
            16384 // length, 2048 // size, length, size, causal=causal
        )
        for size in (64, 128, 256)
        for causal in (False, True)
        for length in (512, 2048, 8192, 16384)
    },
    # None of these is among the shapes that the shipped tables were measured on.
    "models": {
        "llama3-8b 8k": _shape(1, 32, 8192, 128, key_heads=8, causal=True),
        "llama3-8b prompt 700": _shape(1, 32, 700, 128, key_heads=8, causal=True),
        "gpt2": _shape(16, 12, 1024, 64, causal=True),
        "vit-b 197": _shape(128, 12, 197, 64),
        "siglip 729": _shape(16, 16, 729, 72),
        "sd1.5 4096": _shape(4, 8, 4096, 40),
        "flux 4608": _shape(1, 24, 4608, 128),
    },
    # Lengths and batches that fill neither the tiles nor the GPU evenly.
    IN_BETWEEN: {
        f"d{size} b{batch} n{length} {'causal' if causal else 'full'}": _shape(
            batch, 2048 // size, length, size, causal=causal
        )
        for size in (64, 128, 256)
        for causal in (False, True)
        for batch, length in ((3, 300), (48, 300), (3, 640), (1, 1500), (5, 1500), (1, 5000))
    },
    "masks and dropout": {
        "gpt2 dropout": _shape(16, 12, 1024, 64, causal=True, dropout_p=0.1),
        "bert padded": _shape(32, 12, 512, 64, mask="padding"),
        "packed documents": _shape(2, 16, 4096, 128, mask="documents"),
        "t5 bias": _shape(16, 12, 512, 64, mask="bias"),
    },
}


def flops(shape: Shape, train: bool) -> float | None:
    """The backward counts as five products, the least there can be. Masks have no agreed count."""
    if "mask" in shape:
        return None
    scores = shape["batch"] * shape["heads"] * shape["length"] ** 2
    return float(
        (14 if train else 4) * shape["head_size"] * scores * (0.5 if shape.get("causal") else 1)
    )
