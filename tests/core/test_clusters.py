"""Clusters of blocks: their launch, multicast and distributed shared memory."""

import dataclasses

import pytest
import torch
from clustered import DEPTH, ROWS, Spec, Tuning, clustered
from devices import by_device, gpu_of
from support import HOPPER

import torch_vidrial as tv
from torch_vidrial import jit

KERNEL = clustered.definition
AMPERE = jit.target.named("sm_86")
NO_FIRST_SYNC, NO_LAST_SYNC, NO_TAIL, NO_SUCH_RANK, POP_MISSED = range(1, 6)


def operands(device, rows, steps=5):
    return [torch.randint(-3, 4, (n, steps * DEPTH), device=device).half() for n in (rows, 64)]


def assert_exact(results, a, b):
    for actual, exact in zip(results, KERNEL.reference(a, b, 0), strict=True):
        assert torch.equal(actual, exact.to(actual.dtype))


def runner_of(tuning, gpu):
    return jit.Runner(jit.build(KERNEL.template.program(gpu, Spec(), tuning)), tuning, gpu)


@pytest.mark.kernels
@pytest.mark.emulates(2)
def test_every_size_of_cluster_is_right(device):
    sizes = 3 if gpu_of(device).generation.has_clusters else 1
    many = by_device(device, 301, 9) * ROWS - 5  # which leaves a block with no row
    for rows, steps in [(1, 1), (many, 3), (many, 5)]:
        assert tv.testing.check_configs(clustered, *operands(device, rows, steps)) == sizes


@pytest.mark.kernels
@pytest.mark.emulates(2)
def test_one_replay_serves_new_sizes(device):
    kernel = tv.Kernel(KERNEL)
    for rows in (70, 300, 1000):
        a, b = operands(device, rows, 2)
        assert_exact(kernel(a, b), a, b)
    assert kernel._run.replays.count == 1


@pytest.mark.gpu
def test_a_cuda_graph_may_hold_the_first_launch():
    kernel, graph, (a, b) = tv.Kernel(KERNEL), torch.cuda.CUDAGraph(), operands("cuda", 20_000)
    with torch.cuda.graph(graph):
        results = [kernel(a, b) for _ in range(3)]
    a.copy_(a.flip(0))
    graph.replay()
    for each in results:
        assert_exact(each, a, b)


@pytest.mark.kernels
@pytest.mark.emulates(2)
def test_a_persistent_grid_has_only_the_clusters_that_fit(device):
    gpu, (a, b) = gpu_of(device), operands(device, 300 * ROWS, 1)
    for tuning in KERNEL.tunings(Spec(), gpu):
        size, runner = tuning.blocks_per_cluster, runner_of(tuning, gpu)
        clusters = gpu.multiprocessors // size
        if device == "cuda" and size > 1:
            clusters = min(clusters, runner.launcher.kernel.resident_clusters(0))
        assert clusters and runner.grid_of(KERNEL.plan(a, b), a.get_device())[0] == clusters * size


def test_configs_that_the_gpu_cannot_hold_are_pruned():
    def sizes(gpu):
        return [tuning.blocks_per_cluster for tuning in KERNEL.tunings(Spec(), gpu)]

    assert sizes(HOPPER) == [2, 4, 1] and sizes(AMPERE) == [1]
    assert sizes(dataclasses.replace(HOPPER, multiprocessors=3)) == [2, 1]
    with pytest.raises(tv.CompileError, match="this GPU's generation has no clusters"):
        jit.build(KERNEL.template.program(AMPERE, Spec(), Tuning(2)))


def test_a_launch_that_cannot_be_says_why():
    a, b = operands("cpu", 200)
    call = KERNEL.plan(a, b)
    with (
        tv.emulate("sm_90") as gpu,
        pytest.raises(jit.LaunchError, match="not whole clusters of 2"),
    ):
        runner_of(Tuning(2), gpu)(dataclasses.replace(call, grid=lambda *_: 3), -1)
    with tv.emulate("sm_90", multiprocessors=1) as gpu:
        with pytest.raises(jit.LaunchError, match="no room for a cluster of 2"):
            clustered.run_with(Tuning(2), a, b)
        with pytest.raises(jit.LaunchError, match="at least 2 multiprocessors"):
            runner_of(Tuning(2), gpu).launcher(-1, (2, 1, 1), call.arguments)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (NO_FIRST_SYNC, r"of block \(\d, 0, 0\), which may not have started(.|\n)*Peers::map"),
        (NO_LAST_SYNC, r"of block \(\d, 0, 0\), which has exited(.|\n)*Peers::map"),
        (NO_TAIL, r"of block \(\d, 0, 0\), which has exited(.|\n)*bs.pop"),
        (NO_SUCH_RANK, r"block of rank \d in a cluster of 2"),
        (POP_MISSED, r"deadlock in the cluster(.|\n)*block \(1, 0, 0\):(.|\n)*lacks 4 of its 8"),
    ],
)
def test_the_emulator_reports_a_mistake_in_any_order_of_blocks(mistake, message):
    for seed in range(4):
        with tv.emulate("sm_90", seed=seed), pytest.raises(tv.EmulatorError, match=message):
            clustered.run_with(Tuning(2), *operands("cpu", 2 * ROWS), mistake)
