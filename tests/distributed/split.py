"""Distributed calls dressed as ordinary ones: whole tensors go in and out on every rank."""

import torch
import torch.distributed as dist
from processes import assert_same, summed
from torch.distributed.tensor import DTensor, Replicate, Shard

import torch_vidrial as tv


class _Shared(torch.autograd.Function):
    """A tensor that all ranks use, and whose gradient is thus the sum of theirs."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient)


def _shared(x):
    return _Shared.apply(x) if torch.is_tensor(x) and x.requires_grad else x


def _counted_once(x):
    """Every rank goes on to compute the same loss."""
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * (dist.get_rank() == 0))
    return x


def _over_sequence(context, method, dim, sequence_results):
    def call(**arguments):
        arguments = {name: _shared(x) for name, x in arguments.items()}
        for name in ("q", "k", "v", "log_g"):
            if name in arguments:
                arguments[name] = context.shard(arguments[name], dim)
        found = method(**arguments)
        whole = [
            _counted_once(context.unshard(x, dim) if i < sequence_results else x)
            for i, x in enumerate([found] if torch.is_tensor(found) else found)
        ]
        return whole[0] if len(whole) == 1 else whole

    return call


def split_attention(mesh, layout="zigzag"):
    context = tv.distributed.ContextParallel(mesh, layout=layout)
    return _over_sequence(context, context.attention, 2, 2)


def split_retention(mesh, layout="zigzag"):
    context = tv.distributed.ContextParallel(mesh, layout=layout)
    return _over_sequence(context, context.power_retention, 1, 1)


def placed(x, mesh, placements):
    """A differentiable DTensor of a tensor that every rank has."""
    whole = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(placements=placements)


def _own_part(x, mesh, dim):
    return x.chunk(mesh.size(), dim)[mesh.get_local_rank()]


def on_even_shards(function, mesh, **dims):
    """`function` on DTensors, with no all-gather, which gloo cannot do for CUDA tensors."""
    context = tv.distributed.ContextParallel(mesh, layout="contiguous")

    def sharded(x, dim):
        if dim is None:
            return DTensor.from_local(x, mesh, [Replicate()])
        return DTensor.from_local(_own_part(_shared(x), mesh, dim), mesh, [Shard(dim)])

    def call(**arguments):
        found = function(**arguments | {n: sharded(arguments[n], d) for n, d in dims.items()})
        if found.placements[0].is_partial():
            return found.full_tensor()
        return _counted_once(context.unshard(found.to_local(), found.placements[0].dim))

    return call


def trained(function, tensors):
    """The results, and the gradients of all floating-point tensors."""
    leaves = {n: x.clone().requires_grad_(x.is_floating_point()) for n, x in tensors.items()}
    results = function(**leaves)
    results = [results] if torch.is_tensor(results) else list(results)
    generator = torch.Generator().manual_seed(2)
    upstream = [torch.randn(x.shape, generator=generator).to(x) for x in results]
    leaves = {f"d_{name}": x for name, x in leaves.items() if x.requires_grad}
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    return dict(enumerate(results)) | dict(zip(leaves, gradients, strict=True))


def assert_trains_the_same(ours, one_process, **tensors):
    """In float64. A log-sum-exp is float32 all the same."""
    actual, expected = trained(ours, tensors), trained(one_process, tensors)
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert_same(actual[name], x, name, 1e-11 if x.dtype == torch.float64 else 2e-7)
