"""The accuracy bound that every kernel is held to."""

import math
from collections.abc import Iterable

import torch


def _largest_finite(tensor: torch.Tensor) -> float:
    wide = tensor.float() if tensor.element_size() == 1 else tensor  # FP8 has no arithmetic
    finite = wide.detach().nan_to_num(nan=0, posinf=0, neginf=0)
    return finite.abs().max().item() if tensor.numel() else 0.0


def input_scale(inputs: Iterable[object]) -> float:
    floats = (x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point())
    # The size of an FP8 value says nothing without its scale.
    return max((_largest_finite(x) for x in floats if x.element_size() > 1), default=0.0)


def _place(flat_index: torch.Tensor, shape: torch.Size) -> tuple[int, ...]:
    return tuple(int(i) for i in torch.unravel_index(flat_index, shape))


class _SmallValues:
    """Judges the values that a tolerance scaled by the largest one cannot tell from zero.

    No single one can be held to its own size, for it may be what is left of large terms that
    cancel. But rounding errs both ways, and a missing term or a wrong factor does not. So of the
    values between two powers of two, no more than a share may be too small, or too large.
    """

    _SHARE = 3 / 4
    _FEWEST = 64  # different ones, or it could be chance
    _MARGIN = 1 / 32  # of a value, beside twice its error in the plain formula
    _BINADES = 20  # under the largest value. Below that, float32 sums are noise.

    def __init__(
        self, exact: torch.Tensor, plain: torch.Tensor, info: torch.finfo, tolerance: float
    ) -> None:
        margin, size = max(self._MARGIN, 2 * info.eps), exact.abs()
        least = max(_largest_finite(exact) * 2.0**-self._BINADES, info.tiny * info.eps / margin)
        self._indices = ((least < size) & (size < tolerance / margin)).flatten().nonzero()[:, 0]
        self._exact = exact.take(self._indices)
        plain_error = (plain.take(self._indices) - self._exact).abs()
        self._allowed = margin + 2 * plain_error / self._exact.abs()
        self._binade = (self._exact.abs() / least).log2().long()

    def violation(self, actual: torch.Tensor) -> str | None:
        found = actual.take(self._indices)
        excess, counts = found / self._exact - 1, self._binade.bincount()
        for word, off in ("small", -excess > self._allowed), ("large", excess > self._allowed):
            shares = self._binade[off].bincount(minlength=len(counts)) / counts
            for binade in (shares > self._SHARE).nonzero()[:, 0].flip(0):
                members = (off & (self._binade == binade)).nonzero()[:, 0]
                if len(self._exact[members].float().unique()) >= self._FEWEST:
                    first, exact = members[0], self._exact[members[0]].item()
                    return (
                        f"{len(members)} of the {counts[binade]} values of a size near "
                        f"{abs(exact):.1g} are too {word}; at "
                        f"{_place(self._indices[first], actual.shape)} it has "
                        f"{found[first].item():.6g}, not {exact:.6g}"
                    )
        return None


class Bound:
    """Twice the plain formula's error, one ulp of the largest value, and 1e-5 of the input scale.

    `exact` was computed in float64 and `plain` in the inputs' dtype. Infinities, NaNs and integers
    must match exactly. Values far below the largest must not lean one way either.
    """

    def __init__(
        self, exact: torch.Tensor, plain: torch.Tensor, dtype: torch.dtype, scale: float
    ) -> None:
        self.exact, self.tolerance, self._small = exact.detach(), 0.0, None
        if dtype.is_floating_point:
            info, plain = torch.finfo(dtype), plain.detach().expand_as(exact)
            largest = max(_largest_finite(exact), info.tiny)
            ulp = info.eps * 2.0 ** math.floor(math.log2(largest))
            self.tolerance = 2 * _largest_finite(plain - exact) + ulp + 1e-5 * scale
            self._small = _SmallValues(self.exact, plain, info, self.tolerance)

    def violation(self, actual: torch.Tensor) -> str | None:
        if actual.shape != self.exact.shape:
            return f"its shape is {tuple(actual.shape)}, not {tuple(self.exact.shape)}"
        actual = actual.detach().to(self.exact.dtype)
        if actual.is_floating_point():
            right = torch.isclose(actual, self.exact, rtol=0, atol=self.tolerance, equal_nan=True)
        else:
            right = actual == self.exact
        if right.all():
            return self._small.violation(actual) if self._small else None
        first = _place((~right).flatten().byte().argmax(), right.shape)
        return (
            f"{right.numel() - right.sum().item()} of {right.numel()} values are off by more than "
            f"{self.tolerance:.3g}; at {first} it has "
            f"{actual[first].item():.6g}, not {self.exact[first].item():.6g}"
        )
