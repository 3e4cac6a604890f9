"""The accuracy bound that every kernel is held to."""

import math
from collections.abc import Iterable

import torch


def _largest_finite(tensor: torch.Tensor) -> float:
    finite = tensor.detach().nan_to_num(nan=0, posinf=0, neginf=0)
    return finite.abs().max().item() if tensor.numel() else 0.0


def input_scale(inputs: Iterable[object]) -> float:
    floats = (x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point())
    return max(map(_largest_finite, floats), default=0.0)


class Bound:
    """Twice the plain formula's error, one ulp of the largest value, and 1e-5 of the input scale.

    `exact` was computed in float64 and `plain` in the inputs' dtype. Infinities, NaNs and integers
    must match exactly.
    """

    def __init__(
        self, exact: torch.Tensor, plain: torch.Tensor, dtype: torch.dtype, scale: float
    ) -> None:
        self.exact, self.tolerance = exact, 0.0
        if dtype.is_floating_point:
            info = torch.finfo(dtype)
            largest = max(_largest_finite(exact), info.tiny)
            ulp = info.eps * 2.0 ** math.floor(math.log2(largest))
            self.tolerance = 2 * _largest_finite(plain - exact) + ulp + 1e-5 * scale

    def violation(self, actual: torch.Tensor) -> str | None:
        if actual.shape != self.exact.shape:
            return f"its shape is {tuple(actual.shape)}, not {tuple(self.exact.shape)}"
        actual = actual.to(self.exact.dtype)
        if actual.is_floating_point():
            right = torch.isclose(actual, self.exact, rtol=0, atol=self.tolerance, equal_nan=True)
        else:
            right = actual == self.exact
        if right.all():
            return None
        first = torch.unravel_index((~right).flatten().byte().argmax(), right.shape)
        return (
            f"{right.numel() - right.sum().item()} of {right.numel()} values are off by more than "
            f"{self.tolerance:.3g}; at {tuple(int(i) for i in first)} it has "
            f"{actual[first].item():.6g}, not {self.exact[first].item():.6g}"
        )
