"""A backward whose gradient has the output's memory order, as in a model."""

import torch
from support import results_and_gradients


def trained(function, tensors):
    def with_its_order(**leaves):
        out = function(**leaves)
        out.register_hook(lambda d_out: torch.empty_like(out).copy_(d_out))
        return out

    return results_and_gradients(with_its_order, tensors)
