"""Times the first training step of new flex_attention variants, and an eager call's host time."""

import os
import tempfile
import time

import torch
import torch.nn.attention.flex_attention  # as users do, for it takes seconds
from ops.flex_attention.variants import variants

import torch_vidrial as tv


def main() -> None:
    q = torch.randn(1, 16, 128, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    every = variants(16, 128, "cuda")
    for name in ("documents, softcap, ALiBi", "learned relative bias"):
        score_mod, mask_mod, _ = every[name]
        start = time.perf_counter()
        tv.flex_attention(q, q, q, score_mod, mask_mod=mask_mod).sum().backward()
        torch.cuda.synchronize()
        print(f"{name}: the first step takes {time.perf_counter() - start:.1f} s")
        with torch.no_grad():
            tv.flex_attention(q, q, q, score_mod, mask_mod=mask_mod)
            start = time.perf_counter()
            for _ in range(1000):
                tv.flex_attention(q, q, q, score_mod, mask_mod=mask_mod)
        print(f"  a later forward takes the host {(time.perf_counter() - start) * 1e3:.0f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TORCH_VIDRIAL_CACHE"]:
        main()
