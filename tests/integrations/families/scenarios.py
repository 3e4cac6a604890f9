"""The ways in which a model is called. Each returns the numbers that a user would rely on."""

import contextlib
import functools
import sys

import torch
import transformers

from families.inputs import PADDING, parameters

SEQUENCES = "input_ids", "inputs_embeds", "input_values", "input_features"
DOCUMENTS = 11, 3, 6


class NotApplicable(Exception):
    pass


def first_tensor(output):
    if torch.is_tensor(output):
        return output if output.is_floating_point() and output.dim() else None
    if isinstance(output, dict):
        preferred = [output.get(name) for name in ("logits", "last_hidden_state")]
        output = [*preferred, *output.values()]
    found = map(first_tensor, output) if isinstance(output, list | tuple) else ()
    return next((x for x in found if x is not None), None)


def _padded(model, inputs, side):
    name = next((name for name in SEQUENCES if name in inputs), None)
    if side is None:
        return inputs
    if name is None or "attention_mask" not in parameters(model):
        raise NotApplicable
    inputs = dict(inputs)
    for source, mask in (name, "attention_mask"), ("decoder_input_ids", "decoder_attention_mask"):
        if source in inputs and mask in parameters(model):
            live = inputs[mask] = inputs[source].new_ones(inputs[source].shape[:2], dtype=int)
            count = live.shape[1] * PADDING // 20
            live[-1, slice(0, count) if side == "left" else slice(-count, None)] = 0
    return inputs


def _live(out, inputs):
    """A padded query that sees no key gives zeros with us, and a mean of the values in eager."""
    for name in "decoder_attention_mask", "attention_mask":
        if name in inputs and inputs[name].shape == out.shape[:2]:
            return out[inputs[name].bool()]
    return out


def _track(model, video):
    """Video trackers take a session. A click on the first frame fills the second's memory."""
    kind = getattr(
        sys.modules[type(model).__module__], type(model).__name__[:-5] + "InferenceSession"
    )
    places = dict.fromkeys(["inference_device", "inference_state_device"], video.device)
    session = kind(video, *video.shape[2:], dtype=video.dtype, **places)
    click = {
        "point_coords": video.new_full((1, 1, 1, 2), 40),
        "point_labels": video.new_ones(1, 1, 1).int(),
    }
    session.add_point_inputs(session.obj_id_to_idx(1), 0, click)
    session.obj_with_new_inputs = [1]
    return [model(session, frame_idx=frame) for frame in range(2)][-1]


def _call(model, inputs):
    return _track(model, **inputs) if "inference_session" in parameters(model) else model(**inputs)


def forward(model, inputs, side=None):
    inputs = _padded(model, inputs, side)
    return _live(first_tensor(_call(model, inputs)), inputs)


def attention_outputs(model, inputs):
    """The model's own output may be rounded to codes, or owe little to some of these layers."""
    outs = []

    def keep(layer, arguments, output):
        if (out := first_tensor(output)) is not None:
            outs.append(out.flatten().float() / out.float().norm().clamp(min=1e-20))

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if "Attention" in type(layer).__name__ and "Deformable" not in type(layer).__name__:
                hooks.enter_context(layer.register_forward_hook(keep))
        _call(model, inputs)
    return torch.cat(outs)


def _cache_name(model):
    names = [name for name in ("cache", "past_key_values") if name in parameters(model)]
    if not names:
        raise NotApplicable
    return names[0]


def steps(model, inputs, side=None):
    """A short prefill, several tokens at once past the window, and then single ones."""
    cache, inputs = {_cache_name(model): None}, _padded(model, inputs, side)
    prefix = "decoder_" if "decoder_input_ids" in inputs else ""
    ids, mask, pieces = f"{prefix}input_ids", f"{prefix}attention_mask", []
    for start, end in (0, 5), (5, 6), (6, 12), (12, 13), (13, 14):
        part = {ids: inputs[ids][:, start:end]}
        if mask in inputs:
            part[mask] = inputs[mask][:, :end]
        out = model(**inputs | part | cache, use_cache=True)
        cache = dict.fromkeys(cache, out["cache" if "cache" in out else "past_key_values"])
        pieces.append(first_tensor(out))
    live = {mask: inputs[mask][:, :14]} if mask in inputs else {}
    return _live(torch.cat(pieces, 1), live)


def generate(model, inputs, side=None, cache=None):
    if not model.can_generate():
        raise NotApplicable
    inputs = _padded(model, inputs, side)
    out = model.generate(
        **inputs,
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
        # One text for every back end, however a near tie falls.
        prefix_allowed_tokens_fn=lambda row, text: [10 + len(text) % 20],
    )
    return torch.stack(out.logits)


def last_logits(model, inputs, static=False):
    if "logits_to_keep" not in parameters(model):
        raise NotApplicable
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=32)
        inputs = inputs | {_cache_name(model): cache}
    return model(**inputs, logits_to_keep=3).logits


def packed(model, inputs, *, offsets=False, padding=0, use_cache=False):
    """Documents in one row, as DataCollatorWithFlattening makes them."""
    if set(inputs) != {"input_ids"} or "position_ids" not in parameters(model):
        raise NotApplicable
    ids = inputs["input_ids"][:1]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collate([{"input_ids": part.tolist()} for part in ids[0].split(DOCUMENTS)])
    del batch["labels"]
    batch = {name: x.to(ids.device) if torch.is_tensor(x) else x for name, x in batch.items()}
    if padding:
        batch["attention_mask"] = torch.ones_like(ids)
        for name in "input_ids", "position_ids", "attention_mask":
            batch[name] = torch.nn.functional.pad(batch[name], (0, padding))
    return first_tensor(model(**batch, use_cache=use_cache))[:, : ids.shape[1]]


def one_by_one(model, inputs):
    """What `packed` must give."""
    if set(inputs) != {"input_ids"} or "position_ids" not in parameters(model):
        raise NotApplicable
    outs = []
    for ids in inputs["input_ids"][:1].split(DOCUMENTS, 1):
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        outs.append(first_tensor(model(input_ids=ids, position_ids=positions, use_cache=False)))
    return torch.cat(outs, 1)


P = functools.partial
LIKE_EAGER = {
    "forward": forward,
    "attention outputs": attention_outputs,
    "right padding": P(forward, side="right"),
    "left padding": P(forward, side="left"),
    "steps": steps,
    "steps, left padding": P(steps, side="left"),
    "generate": generate,
    "generate, static": P(generate, cache="static"),
    "generate, static, left padding": P(generate, side="left", cache="static"),
    "last logits": last_logits,
    "last logits, static": P(last_logits, static=True),
}
PACKED = {
    "packed": packed,
    "packed, cache": P(packed, use_cache=True),
    "packed, offsets, cache": P(packed, offsets=True, use_cache=True),
    "packed, padding": P(packed, padding=3),
}
