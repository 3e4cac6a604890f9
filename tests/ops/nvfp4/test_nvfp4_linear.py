"""`tv.nvfp4.Linear`, and the checkpoints that it loads.

checkpoints.json has one nn.Linear(32, 2) as each library exported it, with the weight that the
library itself decodes from that.
"""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nvfp4_formula import decoded
from safetensors.torch import load, save
from torch import nn

import torch_vidrial as tv
from torch_vidrial.nvfp4 import Linear

SAVED = json.loads(Path(__file__).with_name("checkpoints.json").read_text())
COMPRESSED_TENSORS, MODEL_OPTIMIZER = SAVED


def saved_by(library):
    """The layer's tensors, and the decoded weight."""
    found = {
        key: torch.frombuffer(bytearray.fromhex(data), dtype=getattr(torch, dtype)).view(shape)
        for key, (dtype, shape, data) in SAVED[library].items()
    }
    return found, found.pop("decoded")


def within_a_model(tensors):
    return {f"0.{key}": x for key, x in tensors.items()}


def assert_same_weight(layer, other):
    for x, y in zip(layer.quantized, other.quantized, strict=True):
        assert x.dtype == y.dtype and torch.equal(x.cpu().float(), y.cpu().float())


@pytest.mark.parametrize("bias", [True, False])
def test_a_converted_layer(device, bias):
    linear = nn.Linear(256, 72, bias, device, torch.bfloat16)
    layer, x = Linear.from_linear(linear), torch.randn(2, 3, 256, device=device).bfloat16()
    weight = decoded(*tv.nvfp4.quantize(linear.weight))
    exact = F.linear(x.double(), weight, linear.bias.double() if bias else None)
    tv.testing.assert_accurate(layer(x), exact=exact, plain=F.linear(x, weight.to(x), linear.bias))
    assert not layer(x).requires_grad
    assert repr(layer) == repr(linear)


def test_a_layer_compiles_and_takes_nvfp4_activations():
    layer = Linear.from_linear(nn.Linear(32, 8, dtype=torch.float16))
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.randn(3, 32)
    for given in x.half(), tv.nvfp4.quantize(x):
        assert layer(given).dtype == torch.float16 and torch.equal(compiled(given), layer(given))


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_round_trips(assign, tmp_path):
    shared = torch.tensor([1e-4])
    model = nn.Sequential(
        *(Linear.from_linear(nn.Linear(32, 32), global_scale=shared) for _ in "ab")
    )
    fresh = nn.Sequential(*(Linear(32, 32, device="meta" if assign else "cpu") for _ in "ab"))
    fresh.load_state_dict(load(save(model.state_dict())), assign=assign)
    x = torch.randn(3, 32)
    torch.save(model, tmp_path / "model.pt")
    for other in fresh, torch.load(tmp_path / "model.pt", weights_only=False):
        assert_same_weight(other[1], model[1])
        assert torch.equal(other(x), model(x))


@pytest.mark.not_emulated
def test_casts_and_moves_leave_the_weight_as_it_is(device):
    layer = Linear.from_linear(nn.Linear(32, 8))
    model = nn.Sequential(copy.deepcopy(layer))
    for change, dtype in (
        (nn.Module.half, torch.float16),
        (lambda m: m.to(device, torch.bfloat16), torch.bfloat16),
        (nn.Module.double, torch.float64),
        (lambda m: m.type(torch.float16), torch.float16),
    ):
        assert change(model)[0].bias.dtype == dtype
        assert_same_weight(model[0], layer)
    assert {x.device.type for x in model.buffers()} == {device}


@pytest.mark.parametrize("library", SAVED)
def test_a_library_s_checkpoint_loads(library):
    tensors, weight = saved_by(library)
    checkpoint, model = within_a_model(tensors), nn.Sequential(Linear(32, 2, dtype=torch.bfloat16))
    model.load_state_dict(checkpoint)
    assert checkpoint.keys() == within_a_model(tensors).keys()
    for layer in model[0], Linear.from_state_dict(checkpoint, "0"), Linear.from_state_dict(tensors):
        assert torch.equal(tv.nvfp4.dequantize(*layer.quantized), weight)
        assert torch.equal(layer.bias, tensors["bias"])


def test_the_state_dict_is_model_optimizer_s():
    layer = Linear.from_state_dict(saved_by(COMPRESSED_TENSORS)[0])
    theirs, _ = saved_by(MODEL_OPTIMIZER)
    del theirs["input_scale"]
    torch.testing.assert_close(layer.state_dict(), theirs)


def test_a_layer_that_a_checkpoint_lacks_is_missing():
    missing, _ = Linear(32, 2, bias=False).load_state_dict({}, strict=False)
    assert missing == ["weight", "weight_scale", "weight_scale_2"]


def scales(*values):
    return torch.tensor(values, dtype=torch.uint8).view(2, -1).view(torch.float8_e4m3fn)


# Changes to Model Optimizer's checkpoint. None removes a key.
WRONG = {
    "ambiguous: 0.weight, 0.weight_global_scale": {"weight_global_scale": torch.ones(1)},
    "ambiguous: 0.weight_packed": {"weight": None, "weight_packed": torch.ones(2, 16).byte()},
    "lacks 0.weight_scale_2": {"weight_scale_2": None},
    "lacks 0.weight:": {"weight": None},
    "from_linear": {"weight": torch.ones(2, 32), "weight_scale": None, "weight_scale_2": None},
    "0.pre_quant_scale, which tv.nvfp4 does not apply": {"pre_quant_scale": torch.ones(32)},
    "0.weight must be uint8": {"weight": torch.ones(2, 32)},
    r"0.weight must be \(N, K / 2\)": {"weight": torch.ones(32).byte()},
    "0.weight_scale must be float8_e4m3fn": {"weight_scale": torch.ones(2, 2).bfloat16()},
    r"0.weight_scale must be \(2, 2\)": {"weight_scale": scales(56, 56)},
    "NaN or a negative": {"weight_scale": scales(56, 56, 127, 56)},
    "a negative scale": {"weight_scale": scales(56, 56, 184, 56)},
    "0.weight_scale_2 must be float32": {"weight_scale_2": torch.ones(()).bfloat16()},
    "0.weight_scale_2 must be one number": {"weight_scale_2": torch.ones(2)},
    "positive and finite, but is 0": {"weight_scale_2": torch.zeros(())},
    "positive and finite, but is nan": {"weight_scale_2": torch.tensor(torch.nan)},
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_checkpoint_is_named(message):
    changed = saved_by(MODEL_OPTIMIZER)[0] | WRONG[message]
    checkpoint = within_a_model({key: x for key, x in changed.items() if x is not None})
    with pytest.raises((TypeError, ValueError), match=message):
        tv.nvfp4.from_state_dict(checkpoint, "0")
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Sequential(Linear(32, 2)).load_state_dict(checkpoint, strict=False)


def test_other_mistakes_are_named():
    tensors, _ = saved_by(COMPRESSED_TENSORS)
    with pytest.raises(ValueError, match=r"neither 1\.weight nor 1\.weight_packed"):
        Linear.from_state_dict(within_a_model(tensors), "1")
    with pytest.raises(ValueError, match="weight_global_scale must be positive and finite"):
        Linear.from_state_dict(tensors | {"weight_global_scale": torch.zeros(1)})
    with pytest.raises(ValueError, match=r"bias must be \(2,\)"):
        Linear.from_state_dict(tensors | {"bias": torch.zeros(3)})
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        Linear(64, 2).load_state_dict(tensors)
    with pytest.raises(ValueError, match="in_features must be a multiple of 16"):
        Linear(24, 2)
    with pytest.raises(TypeError, match=r"must be an nn\.Linear"):
        Linear.from_linear(nn.Embedding(16, 16))
