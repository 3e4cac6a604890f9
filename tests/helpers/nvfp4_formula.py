"""What the tests of `tv.nvfp4` share."""

import torch

import torch_vidrial as tv

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def decoded(codes, scales, global_scale):
    """The published format, in float64."""
    table = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)
    values = table[torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()]
    each = global_scale[..., None, None] if global_scale.numel() > 1 else global_scale
    return values * scales.double().repeat_interleave(16, -1) * each.double()


def weight_of(device, *shape):
    """Blocks differ in size, and so do the matrices of a batch."""
    *batch, n, k = shape
    sizes = torch.randn(*batch, n, k // 16, 1, device=device).exp()
    weight = (torch.randn(*batch, n, k // 16, 16, device=device) * sizes).flatten(-2) / 50
    return tv.nvfp4.quantize(weight * (0.5 + torch.rand(*batch, 1, 1, device=device)))
