"""tv.autotune and tv.testing."""

import weakref
from unittest import mock

import flawed
import pytest
import rms_norm
import torch
from flawed import NONE, OVERRUN, SLOW, UNCOMPILABLE, UNWRITTEN, WRONG

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.tuning import records, selection, timing
from torch_vidrial.tuning.guards import GuardedMemory
from torch_vidrial.tuning.sweep import Watcher, sweep

gpu = pytest.mark.gpu
pytestmark = pytest.mark.usefixtures("no_records")


@gpu
def test_nothing_is_tuned_by_default():
    x = torch.randn(1000, device="cuda")
    assert torch.equal(flawed.define_add_one("add_one", SLOW, NONE)(x), x + 1)
    assert records.stored() == []


@gpu
def test_the_fastest_right_config_wins_and_is_used(monkeypatch):
    add_one = flawed.define_add_one("add_one", SLOW, WRONG, UNWRITTEN, OVERRUN, UNCOMPILABLE, NONE)
    x = torch.randn(1000, device="cuda")
    add_one(x)
    choices, choose = [], selection.best_fit
    monkeypatch.setattr(selection, "best_fit", lambda *a: choices.append(choose(*a)) or choices[-1])
    with (
        pytest.warns(tv.TuningWarning, match="3 configs .* are wrong"),
        pytest.warns(tv.TuningWarning, match="1 configs .* do not compile"),
        tv.autotune() as session,
    ):
        assert torch.equal(add_one(x), x + 1)
        add_one(x[:900])  # the same bucket
    (record,) = session.records
    assert record.tuning == {"flaw": NONE} and record.complete
    assert record.gpu == jit.target_of(0).model and records.stored() == [record]
    assert choices[-1].record == record

    with tv.autotune() as again:
        add_one(x)
    assert again.records == []


@gpu
@pytest.mark.filterwarnings("ignore::torch_vidrial.TuningWarning")
def test_with_no_right_config_nothing_is_stored():
    with pytest.raises(RuntimeError, match=r"no config .* works"), tv.autotune():
        flawed.define_add_one("add_one", WRONG)(torch.randn(1000, device="cuda"))
    assert records.stored() == []


@gpu
def test_an_update_in_place_is_applied_once_and_no_random_number_is_drawn():
    x = torch.zeros(1000, device="cuda")
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with tv.autotune() as session:
        flawed.define_add_one_in_place()(x)
    assert len(session.records) == 1 and (x == 1).all()
    assert torch.equal(states[0], torch.get_rng_state())
    assert torch.equal(states[1], torch.cuda.get_rng_state())


@gpu
def test_the_budget_cuts_a_sweep_short_and_a_later_one_finishes_it():
    add_one, x = flawed.define_add_one("add_one", SLOW, NONE), torch.randn(1000, device="cuda")
    with pytest.warns(tv.TuningWarning, match="1 shapes left"), tv.autotune(1e-3) as session:
        add_one(x)
        assert torch.equal(add_one(x[:10]), x[:10] + 1)
    assert [record.complete for record in session.records] == [False]
    with tv.autotune() as session:
        add_one(x)
    assert [record.complete for record in session.records] == [True]


@gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_is_tuned_too(compiled, capsys):
    x = torch.randn(64, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def model(x):
        return rms_norm.rms_norm(x, x.new_ones(256)).sum()

    with tv.autotune() as session:
        (torch.compile(model, backend="aot_eager") if compiled else model)(x).backward()
    kernels = [record.kernel for record in session.records]
    assert kernels == ["examples::rms_norm", "examples::rms_norm_backward"]
    assert "tuning examples::rms_norm" in capsys.readouterr().err


@gpu
def test_host_work_does_not_count_as_a_running_config(monkeypatch):
    class Spy(Watcher):
        current = None

        def running(self, tuning):
            self.current = tuning

    spy, during_checks = Spy(), []
    monkeypatch.setattr(
        GuardedMemory, "intact", lambda _: during_checks.append(spy.current) or True
    )
    kernel = flawed.define_add_one("add_one", SLOW, NONE).definition
    sweep(kernel, kernel.example_inputs("cuda", {}), spy)
    assert during_checks == [None, None] and spy.current is None


@gpu
def test_tuning_a_model_that_is_compiled_into_cuda_graphs():
    add_one = flawed.define_add_one("add_one", SLOW, NONE)
    model = torch.compile(lambda x: add_one(2 * x), mode="reduce-overhead", fullgraph=True)
    with tv.autotune() as session:
        for _ in range(3):
            x = torch.randn(1000, device="cuda")
            assert torch.equal(model(x), 2 * x + 1)
    assert [record.tuning for record in session.records] == [{"flaw": NONE}]


@gpu
def test_attention_is_tuned_within_its_budget():
    x = torch.randn(2, 4, 300, 256, device="cuda", dtype=torch.bfloat16)
    expected = tv.attention(x, x, x)
    with tv.autotune(1, progress=False) as session, torch.inference_mode():
        out = tv.attention(x.clone(), x, x)
    assert session.records[0].bucket == {"queries": 512, "keys": 512, "heads": 8}
    torch.testing.assert_close(out, expected, rtol=0.02, atol=0.02)


def test_a_race_keeps_the_tensors_that_its_graphs_read(monkeypatch):
    no_gpu = mock.MagicMock()
    no_gpu.cuda.Event.return_value.elapsed_time.return_value = 1.0
    monkeypatch.setattr(timing, "torch", no_gpu)
    race, tensor = timing.Race(), torch.ones(1)
    reference = weakref.ref(tensor)
    race.enter("sum", tensor.sum)
    del tensor
    assert reference() is not None


def test_a_budget_must_be_positive():
    with pytest.raises(ValueError, match="seconds"), tv.autotune(0):
        pass


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (WRONG, "1000 of 1000 values are off"),
        (UNWRITTEN, r"at \(999,\) it has nan"),
        (OVERRUN, "(wrote outside|0 bytes past the end of argument 1)"),
        (UNCOMPILABLE, "meant not to compile"),
    ],
)
def test_check_configs_names_the_config_and_its_flaw(device, flaw, message):
    add_one = flawed.define_add_one("add_one", flaw, NONE)
    with pytest.raises(AssertionError, match=f"1 of 2 configs failed:\n  flaw={flaw}: .*{message}"):
        tv.testing.check_configs(add_one, torch.randn(1000, device=device))


@pytest.mark.kernels
def test_poisoned_memory(device):
    neighbours = [torch.zeros(1000, device=device) for _ in range(3)]
    del neighbours[1]
    tv.testing.poison_free_memory()
    assert all(torch.empty(size, device=device).isnan().all() for size in (1000, 1 << 22))


def test_guarded_memory_poisons_and_sees_an_overrun():
    with GuardedMemory() as memory:
        fresh, zeros = torch.empty(3, 5), torch.zeros(4)
    assert fresh.isnan().all() and not zeros.any() and memory.intact()
    fresh.as_strided((16,), (1,))[-1] = 0
    assert not memory.intact()
