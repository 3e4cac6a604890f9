"""A tiny model from a default config, whose sizes are known by their names."""

import copy
import functools
import re

import torch
from transformers import PreTrainedConfig

WORDS, WINDOW = 512, 8
MOST_PARAMETERS = 40_000_000
LAYERS = r"(\w+_)?(num_\w*layers|n_layers?|(en|de)coder_layers)|depth|layers|num_blocks"
# The first pattern that matches a name decides. "keep" leaves the default.
SIZES = {
    r"num_(kv_shared|mtp|nextn_predict|feat_extract)_layers|qk_\w+|index\w*_dim|v_head_dim": "keep",
    r"linear_num_\w*heads": 2,
    r"linear_\w*head_dim|mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 16,
    r"(linear|mamba|ssm)_\w+|\w*mamba_heads|\w*conv_\w+|backbone_\w+": "keep",
    r"(\w+_)?(num_key_value_heads|kv_heads)": "key heads",
    r"(\w+_)?(attention_heads|num_heads|n_heads?)": "heads",
    r"(\w+_)?head_dim|d_kv|kv_channels": "head size",
    r"(\w+_)?(intermediate_(size|dim)\w*|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|n_inner)": 64,
    r"dim_feedforward|\w*feed_forward_\w*size|\w+_lora_rank": 64,
    r"(\w+_)?(hidden_(size|dim)|embed_dim|d_model|n_embd|projection_dim|output_dim)": "width",
    r"adapter_(in|out)_dim|adapter_input_size": "width",
    r"dim|embedding_(size|dim)|word_embed_proj_dim": "width",
    r"(\w+_)?vocab_size\w*|encoder_hash_byte_group_vocab": WORDS,
    # Every token takes every expert, so rounding cannot change a route.
    r"(\w+_)?(num|n)_(local_|routed_)?experts(_per_tok\w*)?|moe_(k|top_?k)|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|max_window_layers|num_dense_layers": 1,
    r"(\w+_)?sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
    r"num_filters|base_channels|upsample_initial_channel": 32,
    r"num_queries": 12,
    r"max_source_positions": 128,
}
# Defaults leave these to a checkpoint's config, and no model can be built without them.
REQUIRED = r"head_dim|num_key_value_heads|vocab_size|\w*experts(_per_tok)?|moe_intermediate_size"


def _size(name, value, width):
    if name.endswith(("_token_id", "_token_index")):
        return value if value < WORDS else WORDS // 2 + value % (WORDS // 2)
    rule = next((rule for pattern, rule in SIZES.items() if re.fullmatch(pattern, name)), None)
    if rule is None:
        return min(value, 2) if re.fullmatch(LAYERS, name) else value
    if value <= 0 or isinstance(rule, int):
        return value if value <= 0 else rule
    widths = width and {"width": width, "head size": width // 2, "heads": 2, "key heads": 1}
    return (widths or {}).get(rule, value)


def _one_layer_of_each_kind(fields):
    """The indices of the layers to keep, by the lists that describe each layer."""
    count = fields.get("num_hidden_layers", fields.get("num_layers"))
    lists = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) == count and count > 2
    }
    kinds = list(zip(*(map(str, value) for value in lists.values()), strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    return lists, kept * 2 if len(kept) == 1 else kept


def shrink(config, width):
    """A width of None keeps the widths and the heads."""
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    lists, kept = _one_layer_of_each_kind(fields)
    new = {}
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            shrink(value, width)
        elif type(value) is int:
            new[name] = _size(name, value, width)
        elif value is None and re.fullmatch(REQUIRED, name) and width:
            new[name] = _size(name, 1, width)
        elif name in lists:
            new[name] = [value[index] for index in kept]
        elif name == "conv_dim":
            new[name] = [32] * (len(value) - 1) + [width or 32]
        elif name == "depths" and value:
            new[name] = [min(depth, 2) for depth in value]
        elif name.endswith("_token_id") and isinstance(value, list):
            new[name] = [_size(name, token, width) for token in value]
    if lists:
        new["num_hidden_layers" if "num_hidden_layers" in fields else "num_layers"] = len(kept)
    for name in [name for name in new if name.endswith("num_key_value_heads")]:
        heads = name.replace("key_value", "attention")
        if fields[name] == fields.get(heads, 0) or (heads in new and "kv_lora_rank" in fields):
            new[name] = new[heads]
    if type(fields.get("patch_size")) is int and new.get("image_size", 0) > 8 * new["patch_size"]:
        new["image_size"] = 8 * new["patch_size"]
    if "mamba_n_heads" in fields and "mamba_d_head" in fields and width:
        new |= {"mamba_n_heads": 2 * fields["mamba_expand"], "mamba_d_head": width // 2}
    if "qk_rope_head_dim" in fields:  # latent attention, whose head sizes depend on each other
        new.pop("head_dim", None)
    vars(config).update(new)


def override(config, table):
    """Sets what `table` holds for the config's model type, and likewise in each of its parts."""
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            override(part, table)
    for path, value in table.get(type(config).__name__.removesuffix("Config"), {}).items():
        *parents, name = path.split(".")
        vars(functools.reduce(getattr, parents, config))[name] = copy.deepcopy(value)


@torch.no_grad()
def _randomize(model):
    """Scores of about 1, and no gate or scale left at zero, so that a wrong mask shows."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point() or not weight.numel():
            continue
        if weight.squeeze().dim() > 1:
            fan_in = weight[0].numel() if "conv" in name or weight.dim() > 3 else weight.shape[-1]
            weight.normal_(std=((2 if weight.dim() > 3 else 1) / fan_in) ** 0.5)
        elif not weight.isfinite().all() or not 0.01 < weight.abs().max() < 1e4:
            weight.normal_(std=0.1 if name.endswith("bias") else 0.5)


def instantiate(model_class, config, attention):
    return model_class._from_config(
        copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
    ).eval()


def build(model_class, config, attention):
    with torch.device("meta"):
        sketch = instantiate(model_class, config, attention)
    count = sum(x.numel() for x in (*sketch.parameters(), *sketch.buffers()))
    if count > MOST_PARAMETERS:
        name = max(sketch.named_parameters(), key=lambda pair: pair[1].numel())[0]
        raise MemoryError(f"{count:,} parameters, the most in {name}")
    torch.manual_seed(0)
    model = instantiate(model_class, config, attention)
    _randomize(model)
    return model
