"""Builds a family's tiny models, and compares each scenario with eager attention."""

import contextlib
import copy
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from transformers import AttentionInterface

from families import catalog, outcomes, scenarios, shrinking, special_configs
from families import inputs as derived
from torch_vidrial.integrations.transformers import NAME, attention_function
from torch_vidrial.integrations.transformers.lazy_mask import LazyMask

AGREES, NOT_CALLED = "agrees", "never calls the back end"
# Of the result's norm, in float32.
TOLERANCE = 1e-4


class Unbuildable(Exception):
    pass


def _described(error):
    place = traceback.extract_tb(error.__traceback__)
    place = next((x for x in reversed(place) if "/models/" in x.filename), place[-1])
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"


def _config(model_class, width):
    config_class = catalog.config_class(model_class)
    name = config_class.__name__.removesuffix("Config")
    config = config_class(**copy.deepcopy(special_configs.ARGUMENTS.get(name, {})))
    if model_class.__name__.endswith(catalog.CAUSAL) and hasattr(config, "is_decoder"):
        config.is_decoder = True
        if hasattr(config, "add_cross_attention") and not config.is_encoder_decoder:
            config.add_cross_attention = True
    shrinking.shrink(config, width)
    shrinking.override(config, special_configs.OVERRIDES)
    return config


@torch.no_grad()
def tiny(model_class):
    """A model with eager attention, and inputs that it accepts."""
    errors, baseline = [], "sdpa" if model_class.__name__ in outcomes.EAGER_IS_BROKEN else "eager"
    # Some default rotary sections add up to a head size of 128.
    for width in 128, 256, None:
        try:
            model = shrinking.build(model_class, _config(model_class, width), baseline)
        except Exception as error:
            errors.append(_described(error))
            continue
        for inputs in derived.candidates(model):
            try:
                out = scenarios.forward(model, inputs)
                assert out.isfinite().all(), "eager attention's result is not finite"
                return model, inputs
            except Exception as error:
                errors.append(_described(error))
    raise Unbuildable("; ".join(dict.fromkeys(errors)) or "no inputs can be derived")


def _with_our_attention(eager):
    try:
        ours = shrinking.instantiate(type(eager), eager.config, NAME)
    except KeyError:  # it picks a class by the name, so it can only be switched once it is built
        ours = copy.deepcopy(eager)
        ours.set_attn_implementation(NAME)
    ours.load_state_dict(eager.state_dict())
    for own, buffer in zip(ours.buffers(), eager.buffers(), strict=True):
        if own.shape == buffer.shape:  # otherwise it is a table of positions that a run has grown
            own.copy_(buffer)
    return ours


@contextlib.contextmanager
def _registered(function):
    with mock.patch.dict(AttentionInterface._global_mapping, {NAME: function}):
        yield


def _run(scenario, model, inputs):
    torch.manual_seed(0)
    weight = next(model.parameters())

    def placed(x):
        """A copy, since some models write to their inputs."""
        return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype, copy=True)

    inputs = {name: placed(x) if torch.is_tensor(x) else x for name, x in inputs.items()}
    return scenario(model, inputs).float().nan_to_num(torch.nan, 0, 0)


def _error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def _as_eager_pads(mask, dtype):
    if mask is None or mask.dtype != torch.bool:
        return mask
    if isinstance(mask, LazyMask) and mask.pattern.live is None:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def _verdict(scenario, ours, inputs, expected, bound, reached):
    calls = []

    def counted(module, query, key, value, attention_mask, **options):
        if type(ours).__name__ in outcomes.READS_PADDING:
            attention_mask = _as_eager_pads(attention_mask, query.dtype)
        calls.append(module)
        reached.update(type(module).__mro__)
        return attention_function(module, query, key, value, attention_mask, **options)

    try:
        with _registered(counted):
            error = _error(_run(scenario, ours, inputs), expected)
    except Exception as raised:
        refused = isinstance(raised, ValueError) and f'"{NAME}" does not' in str(raised)
        return f"refused: {raised}" if refused else f"raises {_described(raised)}"
    if not error <= bound:
        return f"differs by {error:.2g}, where {bound:.2g} is allowed"
    return AGREES if calls else NOT_CALLED


def _misattending(module, query, key, value, attention_mask, **options):
    return attention_function(module, query, key, value.flip(2), attention_mask, **options)


@torch.no_grad()
def compare(eager, inputs, device, dtype, reached):
    """A verdict for each scenario that eager attention itself can run."""
    ours, exact, plain = _with_our_attention(eager).to(device), eager.to(device), None
    if dtype != torch.float32:
        ours, plain = ours.to(dtype), copy.deepcopy(exact).to(dtype)
    elif hasattr(eager.config, "num_queries"):  # a random detector's proposals tie in float32
        ours, exact = ours.double(), exact.double()

    def target(scenario):
        expected = _run(scenario, exact, inputs)
        assert expected.isfinite().all()
        if plain is None:
            return expected, TOLERANCE
        return expected, 2 * _error(_run(scenario, plain, inputs), expected) + torch.finfo(
            dtype
        ).eps

    targets = {}
    for name, scenario in scenarios.LIKE_EAGER.items():
        with contextlib.suppress(Exception):
            targets[name] = scenario, target(scenario)
    with contextlib.suppress(Exception):
        apart = target(scenarios.one_by_one)
        # Recurrent and convolutional layers mix documents, whatever attention does.
        if _error(_run(scenarios.packed, exact, inputs), apart[0]) <= TOLERANCE:
            for name, scenario in scenarios.PACKED.items():
                with contextlib.suppress(Exception):
                    _run(scenario, exact, inputs)
                    targets[name] = scenario, apart

    verdicts = {
        name: _verdict(scenario, ours, inputs, *goal, reached)
        for name, (scenario, goal) in targets.items()
    }
    if verdicts.get("attention outputs") == AGREES:
        scenario, (expected, bound) = targets["attention outputs"]
        with _registered(_misattending):
            if _error(_run(scenario, ours, inputs), expected) <= 2 * bound:
                verdicts["attention outputs"] = "would agree with wrong attention too"
    return verdicts


class Report(NamedTuple):
    verdicts: dict  # by model class and scenario
    unbuilt: dict  # why, by model class
    unreached: set  # attention classes that were not seen to call our function


def run(family, device, dtype):
    verdicts, unbuilt, reached = {}, {}, set()
    for model_class in catalog.model_classes(family):
        name = model_class.__name__
        try:
            model, inputs = tiny(model_class)
        except Unbuildable as error:
            unbuilt[name] = str(error)
            continue
        found = compare(model, inputs, device, dtype, reached)
        verdicts |= {(name, scenario): verdict for scenario, verdict in found.items()}
    unreached = catalog.attention_classes(family) - reached
    return Report(verdicts, unbuilt, {layer.__name__ for layer in unreached})
