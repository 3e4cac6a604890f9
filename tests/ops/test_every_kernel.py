"""Each shipped kernel against its own formula. A default run emulates all on both generations."""

import inspect

import pytest
from config_checks import assert_shipped_configs_are_right
from devices import gpu_of

from torch_vidrial.cli.naming import BUILT_IN

SMALL = {
    "attention": {"batch": 2, "heads": 4, "key_heads": 2, "length": 150, "head_size": 64},
    "causal": {"batch": 1, "channels": 24, "length": 300},
    "conv": {"batch": 2, "channels": 64, "size": 13},
    "matmul": {"m": 200, "n": 328, "k": 264, "groups": 3, "tokens": 200},
    "nvfp4": {"n": 200, "k": 528},
    "retention": {"batch": 1, "heads": 2, "key_heads": 1, "length": 420, "chunk_size": 128},
}
# Where a kernel has forms that share little, or needs other sizes.
FORMS = {
    "attention_backward": [{"of": "q"}, {"of": "kv"}],
    "attention_decode": [{"length": 2, "keys": 700}],
    **{f"attention_{name}": [{"head_size": 128, "keys": 600}] for name in ("fp8", "quantize")},
    "attention_kvcache": [{"length": 3, "keys": 20}],
    "attention_mask_mod_blocks": [{"length": 1100, "document": 300}],
    "attention_mask_summary": [{"keys": 333}],
    "matmul_dual": [{"for_backward": True}],
    "matmul_fp8": [{"live_k": 133}],
    "matmul_fp8_grouped": [{"groups": 4}],
    "matmul_grouped": [{}, {"along_k": True}],
    "matmul_skinny": [{"m": 3, "k": 2056}],
    "nvfp4_expanded_matmul": [{"m": 100, "experts": 2, "bias": True}],
    "nvfp4_matmul": [{"m": 3}, {"m": 30, "experts": 2, "bias": True}],
    "retention_far": [{}, {"keys": True, "backward": True}],
    **{
        f"retention_{name}": [{}, {"keys": True}]
        for name in ("backward", "operands", "scan", "repair_backward")
    },
}


@pytest.mark.kernels
@pytest.mark.emulates(None)
@pytest.mark.parametrize(
    ("name", "form"), [(name, form) for name in BUILT_IN for form in FORMS.get(name, [{}])], ids=str
)
def test_its_default_config_is_right(device, name, form):
    kernel = BUILT_IN[name]
    if not kernel.definition.covers(gpu_of(device)):
        pytest.skip("this generation has no such kernel")
    known = inspect.signature(kernel.definition.example).parameters
    case = {key: size for key, size in SMALL[name.partition("_")[0]].items() if key in known}
    inputs = kernel.definition.example_inputs(device, case | form)
    assert_shipped_configs_are_right(kernel, *inputs, all_of_them=False)
