"""Models on our ops under DDP, FSDP2, tensor and context parallelism, against one process."""

import copy
import os
import re

import pytest
import torch
from processes import assert_same, on_ranks, square_mesh, summed
from support import ROOT, run_python
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_vidrial as tv


class Model(nn.Module):
    def __init__(self, gate=True):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))
        self.retention = tv.nn.PowerRetention(16, 8, key_heads=4, gate=gate)
        self.double()

    def forward(self, x, starts):
        q, k, v = (f(x).unflatten(2, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = tv.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(out.transpose(1, 2).flatten(2))
        return self.retention(x, document_starts=starts)


def batch():
    return torch.randn(4, 8, 16, dtype=torch.float64), torch.rand(4, 8) < 0.2


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_same_gradients(model, alone, gather=whole):
    for (name, ours), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        assert_same(gather(ours.grad), expected.grad, name)


def check_training(model, alone, data_mesh=None):
    inputs = batch()
    alone(*inputs).square().mean().backward()
    if data_mesh is not None:
        inputs = (x.chunk(data_mesh.size())[data_mesh.get_local_rank()] for x in inputs)
    model(*inputs).square().mean().backward()
    assert_same_gradients(model, alone)


def split_by_heads(model, mesh, local):
    columns = ["q", "k", "v", *(f"retention.{name}_proj" for name in "qkv")]
    columns += ["retention.gate_proj"] * (model.retention.gate_proj is not None)
    plan = {name: ColwiseParallel(use_local_output=local) for name in columns}
    rows = {"o": RowwiseParallel(), "retention.o_proj": RowwiseParallel()}
    return parallelize_module(model, mesh, plan | rows)


@on_ranks()
def test_ddp_and_fsdp(mesh):
    alone = Model()
    check_training(nn.parallel.DistributedDataParallel(copy.deepcopy(alone)), alone, mesh)
    alone = Model()
    check_training(fully_shard(copy.deepcopy(alone), mesh=mesh), alone, mesh)


@on_ranks()
def test_tensor_parallelism(mesh):
    for local, gate in ((True, True), (False, True), (True, False), (False, False)):
        alone = Model(gate)
        check_training(split_by_heads(copy.deepcopy(alone), mesh, local), alone)


@on_ranks(4)
def test_fsdp_over_tensor_parallelism(_):
    mesh, alone = square_mesh(), Model()
    model = split_by_heads(copy.deepcopy(alone), mesh["inner"], local=True)
    check_training(fully_shard(model, mesh=mesh["outer"]), alone, mesh["outer"])


@on_ranks(2)
def test_the_layer_decodes_with_split_heads(mesh):
    alone, (x, _) = Model(), batch()
    for local in (True, False):
        layer = split_by_heads(copy.deepcopy(alone), mesh, local).retention
        with torch.no_grad():
            state = layer(x[:, :-1], return_final_state=True)[1]
            assert_same(layer.step(x[:, -1:], state=state).clone(), alone.retention(x)[:, -1:])


@on_ranks(2)
def test_the_layer_refuses_heads_that_are_split_unevenly(mesh):
    layer = parallelize_module(Model().retention, mesh, {"q_proj": ColwiseParallel()})
    with pytest.raises(ValueError, match="split them alike"):
        layer(batch()[0])


@on_ranks(2)
def test_the_layer_on_a_sharded_batch(mesh):
    alone, (x, starts) = Model().retention, batch()
    layer = distribute_module(copy.deepcopy(alone), mesh)
    layer(distribute_tensor(x, mesh, [Shard(0)]), document_starts=starts).square().sum().backward()
    alone(x, document_starts=starts).square().sum().backward()
    assert_same_gradients(layer, alone)


@on_ranks()
def test_the_layer_on_a_split_sequence(mesh):
    alone, (x, starts), context = Model().retention, batch(), tv.distributed.ContextParallel(mesh)
    layer = copy.deepcopy(alone)
    out = layer(context.shard(x, 1), document_starts=context.shard(starts, 1), context=context)
    out.square().sum().backward()
    alone(x, document_starts=starts).square().sum().backward()
    assert_same_gradients(layer, alone, summed)


@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.not_emulated
@pytest.mark.gpu_cases(0)
def test_the_example(device, no_records):
    output = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(ROOT / "examples/context_parallel.py", "--device", device, "--steps=3"),
        GLOO_SOCKET_IFNAME="lo",
    )
    split, alone = map(float, re.search(r"loss (\S+) split, (\S+) in one", output).groups())
    losses = [float(x) for x in re.findall(r"step \d+: loss (\S+)", output)]
    assert split == pytest.approx(alone, rel=1e-5 if device == "cpu" else 2**-8)
    assert losses[-1] < losses[0] and len(os.listdir(no_records / "tuning")) == 2
