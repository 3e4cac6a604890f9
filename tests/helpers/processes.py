"""Groups of processes over gloo on loopback. Each is started once, and runs many checks."""

import atexit
import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

import torch_vidrial as tv

_PATIENCE = {"cpu": 60, "cuda": 150}  # in seconds; on a GPU, a rank may be compiling


def _serve(rank, count, device, folder, parent):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()  # or else a mesh would give each rank a card of its own
    timeout = datetime.timedelta(seconds=_PATIENCE[device])
    store = dist.FileStore(f"{folder}/store", count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device)
    while True:
        module, name, arguments = parent.recv()
        try:
            torch.manual_seed(0)
            if device == "cuda":
                tv.testing.poison_free_memory()
            check = getattr(importlib.import_module(module), name)
            inspect.unwrap(check)(mesh, **arguments)
            parent.send(None)
        except BaseException:
            parent.send(f"on rank {rank} of {count}:\n{traceback.format_exc()}")


class Group:
    def __init__(self, count, device):
        # The ranks share one import of PyTorch, but CUDA may not survive a fork.
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        context.set_forkserver_preload(["torch_vidrial.distributed", "torch._dynamo", "pytest"])
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = rank, count, device, self.folder.name, theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        self.device = device
        atexit.register(self.stop)

    def run(self, check, **arguments):
        """Calls `check(mesh, **arguments)` on every rank."""
        task = check.__module__, check.__name__, arguments
        if failure := self._first_failure(task, _PATIENCE[self.device]):
            self.stop()  # the others may be stuck in a collective
            _cpu_group.cache_clear()
            pytest.fail(failure, pytrace=False)

    def _first_failure(self, task, seconds):
        for pipe in self.pipes:
            pipe.send(task)
        busy = list(self.pipes)
        while busy:
            ready = multiprocessing.connection.wait(busy, seconds)
            if not ready:
                return f"ranks {[self.pipes.index(pipe) for pipe in busy]} hang"
            for pipe in ready:
                busy.remove(pipe)
                try:
                    if failure := pipe.recv():
                        return failure
                except (EOFError, ConnectionError):
                    return f"rank {self.pipes.index(pipe)} died"
        return None

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


@functools.cache
def _cpu_group(count):
    return Group(count, "cpu")


def on_ranks(*counts):
    """Makes a test of a function whose first parameter is a mesh of CPU ranks."""

    def decorate(check):
        @functools.wraps(check)
        def test(ranks, **arguments):
            _cpu_group(ranks).run(check, **arguments)

        mesh, *rest = inspect.signature(check).parameters.values()
        test.__signature__ = inspect.Signature([mesh.replace(name="ranks"), *rest])
        return pytest.mark.parametrize("ranks", counts or (2, 4))(test)

    return decorate


@functools.cache
def square_mesh():
    """Of four ranks."""
    return dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def summed(x):
    """Over the ranks."""
    total = x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True).contiguous()
    dist.all_reduce(total)
    return total.to(x.dtype)


def assert_same(actual, expected, name="", tolerance=1e-11):
    """For float64."""
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{name}: {text}"
    )
