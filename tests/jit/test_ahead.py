"""Compiling the likely kernels while a call waits for its own."""

import threading
import time
from pathlib import Path

import pytest
import torch
from config_checks import planned
from support import HOPPER, run_python

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.jit import ahead, cache, headers, nvrtc, workers
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.retention.kernels import likely
from torch_vidrial.runtime.kernel import Kernel
from torch_vidrial.tuning import selection


def program(number):
    """It includes no header, and so compiles at once. 0 does not compile."""
    source = f'static_assert({number}); extern "C" __global__ void tiny() {{}}'
    return jit.Program("tiny", source, (f"-arch={HOPPER.arch}",), (headers.own_dir(),), "")


def is_cached(number):
    return cache.load("tiny", program(number).key()) is not None


@pytest.fixture
def compiles(empty_cache, monkeypatch):
    """The programs that workers have begun. They go on once `proceed` is set."""
    monkeypatch.setenv("TORCH_VIDRIAL_COMPILE_WORKERS", "2")
    monkeypatch.setattr(ahead, "_queue", ahead._Queue())
    monkeypatch.setattr(ahead, "_notice", ahead._Notice())
    begun, proceed, build = [], threading.Event(), ahead.build_in_worker

    def held(guess):
        begun.append(guess)
        proceed.wait()
        return build(guess)

    monkeypatch.setattr(ahead, "build_in_worker", held)
    yield begun, proceed
    proceed.set()
    join_workers()


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "vidrial-compile":
            thread.join()


def test_a_later_miss_waits_for_the_running_compile(compiles, monkeypatch):
    begun, proceed = compiles
    assert ahead.build_with(program(1), map(program, (1, 2, 3, 4))).cubin
    while len(begun) < 2:
        time.sleep(0.01)
    assert ahead.build_with(program(4), []).cubin  # which no worker had begun
    monkeypatch.setattr(nvrtc, "compile_source", None)
    threading.Timer(0.1, proceed.set).start()
    assert ahead.build_with(program(2), [program(3)]).cubin
    join_workers()
    assert sorted(begun, key=str) == [program(2), program(3)] and is_cached(3)


def test_a_start_needs_no_call(compiles):
    compiles[1].set()
    ahead.start([program(1)], [program(2)])
    join_workers()
    ahead.start([program(3), program(1)], [program(4)])  # the cache is warm
    join_workers()
    assert [is_cached(number) for number in (1, 2, 3, 4)] == [True, True, False, False]


def test_failed_guesses_have_no_effect(compiles):
    compiles[1].set()
    assert ahead.build_with(program(1), (program(1 // n) for n in (1, 0))).cubin
    assert ahead.build_with(program(2), map(program, (0, 3))).cubin
    join_workers()
    assert is_cached(3)
    with pytest.raises(jit.CompileError, match="static assertion"):
        ahead.build_with(program(0), [])


@pytest.mark.parametrize("cause", ["a hit", "no workers", "no cache"])
@pytest.mark.filterwarnings("ignore:torch_vidrial cannot write")
def test_nothing_is_guessed_in_vain(compiles, monkeypatch, cause):
    if cause == "a hit":
        jit.build(program(1))
    elif cause == "no workers":
        monkeypatch.setenv("TORCH_VIDRIAL_COMPILE_WORKERS", "0")
    else:
        monkeypatch.setenv("TORCH_VIDRIAL_CACHE", f"{__file__}/cache")
    guesses = iter([program(2)])
    assert ahead.build_with(program(1), guesses).cubin and list(guesses) == [program(2)]


@pytest.mark.parametrize(
    ("cores", "quota", "ranks", "count"),
    [(16, "max", "", 14), (2, "max", "", 0), (16, "max", "8", 0), (192, "max", "8", 16),
     (192, "400000", "", 2)],
)  # fmt: skip
def test_workers_take_only_spare_cores(monkeypatch, tmp_path, cores, quota, ranks, count):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(workers, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(workers.os, "sched_getaffinity", lambda process: range(cores))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.delenv("TORCH_VIDRIAL_COMPILE_WORKERS")
    assert ahead.worker_count() == count


def test_one_line_once_the_waits_add_up(compiles, monkeypatch, caplog):
    jit.build(program(9))
    monkeypatch.setattr(ahead, "_QUIET_SECONDS", 1.0)
    monkeypatch.setattr(ahead, "build", lambda program: time.sleep(0.4))
    lines = []
    for number in (9, 1, 9, 2, 3, 4):
        ahead.build_with(program(number), [])
        lines.append(len(caplog.messages))
    assert lines[:3] == [0, 0, 0] and lines[-1] == 1
    assert "compiling kernels in parallel, up to 3 at a time" in caplog.text


def test_neither_a_fork_nor_the_exit_waits_for_a_guess(empty_cache, tmp_path):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(1000)")
    script = """if True:
        import os, sys, time
        from torch_vidrial import jit
        from torch_vidrial.jit import ahead, headers, nvrtc, workers
        def program(name):
            source = "__global__ void %s() {}" % name
            return jit.Program(name, source, ("-arch=sm_80",), (headers.own_dir(),), "")
        nvrtc.__file__, ahead._QUIET_SECONDS = sys.argv[1], 0
        ahead.build_with(program("first"), [program("second"), program("third")])
        while not (workers._live and ahead._notice._given):
            time.sleep(0.01)
        (worker,) = workers._live
        if (child := os.fork()) == 0:
            sys.exit(not ahead.build_with(program("second"), []).cubin)
        assert os.waitpid(child, 0)[1] == 0 and worker.poll() is None
        print("worker", worker.pid)
    """
    output = run_python("-c", script, tmp_path / "stuck.py", TORCH_VIDRIAL_COMPILE_WORKERS="1")
    assert output.count("torch_vidrial is compiling kernels") == 1
    command_line = Path("/proc", output.split()[-1], "cmdline")
    assert not command_line.exists() or not command_line.read_bytes()


def guessed(kernel, inputs):
    spec = kernel.definition.plan(*inputs).spec
    return list(dict.fromkeys(kernel._guesses(spec, HOPPER, inputs)))


def programs_of(name, **case):
    kernel = BUILT_IN[name].definition
    spec = planned(kernel, **case).spec
    tunings = selection.reachable(kernel, spec, HOPPER)
    return {kernel.template.program(HOPPER, spec, tuning) for tuning in tunings}


@pytest.mark.parametrize("first", [{"mask": "padding"}, {}])
def test_a_training_forward_foresees_fine_tuning_and_generation(no_records, first):
    model = {"head_size": 64, "causal": True}
    (p,) = forward.definition.example_inputs("meta", model | first)
    needed = set()
    for batch in ({"mask": "padding"}, {}):
        needed |= programs_of("attention", **model, **batch)
        needed |= programs_of("attention_decode", head_size=64, padded=False, **batch)
        for of in ("q", "kv"):
            needed |= programs_of("attention_backward", of=of, **model, **batch)
    if not first:  # a masked call is never fused
        needed |= programs_of("attention_backward", of="qkv", **model)
        needed |= programs_of("attention_deltas", value_size=64)
    for keys in (4096, 4095):
        needed |= programs_of("attention_key_mask", keys=keys)
        for by_keys in (False, True):
            needed |= programs_of("attention_mask_summary", keys=keys, by_keys=by_keys)
    assert set(guessed(forward, (p._replace(for_backward=True),))) == needed
    assert not any("gradients" in each.name for each in guessed(forward, (p,)))


def test_a_plan_starts_its_kernel_first_and_once(no_records, monkeypatch):
    started, kernel = [], Kernel(forward.definition)
    monkeypatch.setattr(ahead, "start", lambda *lists: started.append([*map(list, lists)]))
    monkeypatch.setattr(jit, "target_of", lambda device: HOPPER)
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")
    (p,) = kernel.definition.example_inputs("meta", {"mask": "padding"})
    for device in (-1, 0, 0):
        kernel.start_compiling(kernel.definition.plan(p).spec, device, p)
    ((programs, guesses),) = started
    assert set(programs) == programs_of("attention", mask="padding")
    assert {each.name for each in guesses} == {
        "vidrial_attention",
        "vidrial_attention_mask_summary",
    }


@pytest.mark.parametrize(
    ("length", "gated", "training"), [(512, True, True), (512, False, False), (64, False, True)]
)
def test_retention_foresees_its_chain(monkeypatch, length, gated, training):
    foreseen, launched = set(), set()

    def note(kernel, call, *others):
        launched.add((kernel, call.spec))
        return lambda call, device: None

    monkeypatch.setattr(Kernel, "_choose", note)
    monkeypatch.setattr(
        likely, "start_compiling", lambda device, *call: foreseen.update(likely.kernels(*call))
    )
    q, k, v = torch.randn(3, 1, length, 2, 32, dtype=torch.bfloat16, requires_grad=training)
    with tv.emulate("sm_90"):
        out = tv.power_retention(
            q, k, v, -torch.rand(1, length, 2) if gated else None, chunk_size=128
        )
        if training:
            out.sum().backward()
    assert foreseen == {each for each in launched if each[0] is not BUILT_IN["retention_gates"]}


@pytest.mark.gpu
@pytest.mark.slow
def test_a_first_call_within_a_graph_capture(empty_cache):
    script = """if True:
        import torch, torch_vidrial as tv
        q, k, v = torch.randn(3, 2, 4, 300, 64, device="cuda", dtype=torch.bfloat16)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = tv.scaled_dot_product_attention(q, k, v, is_causal=True)
        graph.replay()
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.testing.assert_close(out, expected, atol=0.03, rtol=0.03)
        tv.attention(q[:, :, :1], k, v, causal=True)
    """
    run_python("-c", script, TORCH_VIDRIAL_COMPILE_WORKERS="1")
    assert len(list(empty_cache.glob("kernels/vidrial_attention_decode-*"))) == 1
