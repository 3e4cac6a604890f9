import functools
import gc
import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from devices import DEVICES, MULTIPROCESSORS

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import fused
from torch_vidrial.runtime import fallback, replay

pytest.register_assert_rewrite("config_checks", "products", "retention_formula")


def pytest_addoption(parser):
    help_text = "run every case that is left out by default, and every default config"
    parser.addoption("--every-config", action="store_true", help=help_text)


def pytest_configure(config):
    os.environ["TORCH_VIDRIAL_STRICT"] = "1"
    os.environ["TORCH_VIDRIAL_COMPILE_WORKERS"] = "0"  # no core is spare
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # its trial compiles take long
    torch.set_num_threads(1)  # pytest-xdist has the cores
    # Workers inherit these, and so share their kernels. Inductor's keys ignore an op's schema, so
    # its usual folder may hold graphs that call the ops of another checkout.
    for name in ("TORCH_VIDRIAL_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
        if name not in os.environ:
            cache = os.environ[name] = tempfile.mkdtemp(prefix="vidrial-tests-")
            config.add_cleanup(functools.partial(shutil.rmtree, cache, ignore_errors=True))


def applies(item):
    marks = {marker.name for marker in item.iter_markers()}
    return not (marks >= {"kernels", "reference"} or marks >= {"not_emulated", "emulated"})


def cases_by_test(items, mark):
    cases = {}
    for item in items:
        if item.get_closest_marker(mark):
            cases.setdefault((item.path.name, item.originalname), []).append(item)
    return [(name, found) for (_, name), found in cases.items()]


def left_out_of_samples(items):
    for name, found in cases_by_test(items, "sampled"):
        (count,) = found[0].get_closest_marker("sampled").args
        yield from random.Random(name).sample(found, len(found))[count:]
    for _, found in cases_by_test(items, "gpu_cases"):
        (count,) = found[0].get_closest_marker("gpu_cases").args
        yield from [case for case in found if case.get_closest_marker("gpu")][count:]
    for name, found in cases_by_test(items, "emulated"):
        marker = found[0].get_closest_marker("emulates")
        (count,) = marker.args if marker else (1,)
        yield from in_order_of_choice(name, found)[count:] if count is not None else ()


def in_order_of_choice(name, cases):
    """Each generation's first case leads, in one order for a whole file, to share their kernels."""
    firsts = {case.get_closest_marker("emulated").args: case for case in reversed(cases)}
    leaders = [firsts[arch] for arch in sorted(firsts)]
    others = [case for case in cases if case not in leaders]
    random.Random(cases[0].path.name).shuffle(leaders)
    random.Random(name).shuffle(others)
    return leaders + others


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(applies, items)
    if not config.getoption("--every-config"):
        left_out = set(left_out_of_samples(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    start_with_the_slow(items)


def pytest_collection_finish(session):
    gc.freeze()  # or each full collection visits every module and test again
    session.config.add_cleanup(gc.unfreeze)  # or Triton reports leaks at exit


def start_with_the_slow(items):
    """Each worker starts with an equal stretch of the tests, so the slow ones go at their heads."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    slow = [item for item in items if item.get_closest_marker("slow")]
    rest = [item for item in items if not item.get_closest_marker("slow")]
    left, items[:] = len(items), []
    for worker in range(workers):
        own, count = slow[worker::workers], left // (workers - worker)
        own += [rest.pop(0) for _ in range(min(count - len(own), len(rest)))]
        items += own
        left -= len(own)
    items += rest


@pytest.fixture(autouse=True)
def _prepared(request):
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available() or jit.target_of(0).capability < 80:
            pytest.skip("needs a GPU from Ampere on")
        tv.testing.poison_free_memory()
    torch.manual_seed(0)
    if marker := request.node.get_closest_marker("emulated"):
        with tv.emulate(*marker.args, multiprocessors=MULTIPROCESSORS):
            yield
    else:
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def exhaustive(request, size):
    """Other tests compile most configs of the usual head sizes anyway."""
    return size in (64, 128, 256) or request.config.getoption("--every-config")


@pytest.fixture
def some_of(request):
    """Picks the configs that a test compiles: a seeded one, or with --every-config all."""
    if request.config.getoption("--every-config"):
        return list
    return lambda tunings: [random.Random(request.node.name).choice(tunings)]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_VIDRIAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_records(tmp_path, monkeypatch):
    """A cache with tuning records of its own, which shares the compiled kernels."""
    kernels = Path(os.environ["TORCH_VIDRIAL_CACHE"], "kernels").resolve()
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(kernels)
    monkeypatch.setenv("TORCH_VIDRIAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fused_backward(monkeypatch):
    """Attention's backward is fused at any size. Only Hopper has a config for every call."""

    def is_preferred(p, heads, gpu, original=fused.is_preferred):
        if not original(p, heads, gpu):
            assert not gpu.hopper
            pytest.skip("no config fuses this call")
        return True

    monkeypatch.setenv("TORCH_VIDRIAL_BACKWARD", "fused")
    monkeypatch.setattr(fused, "is_preferred", is_preferred)
    replay.forget_all()
    yield
    replay.forget_all()


@pytest.fixture
def matmul_precision():
    """Sets it until the test ends."""
    yield torch.set_float32_matmul_precision
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.fixture
def lenient(monkeypatch):
    """Fallbacks warn, each as if for the first time."""
    monkeypatch.setenv("TORCH_VIDRIAL_STRICT", "0")
    monkeypatch.setattr(fallback, "_announced", set())
