"""Continuous batching: decode steps run on the cache's pages, and other steps on packed sequences.

transformers keeps its block tables, CUDA graphs and mask-free steps for back ends whose name has
"flash". So `install` wraps the functions that ask, and each wrapper acts for our name alone.
"""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching import cache

from torch_vidrial.integrations.transformers.paged_cache import Group, layout
from torch_vidrial.integrations.transformers.refusals import NAME, refusal
from torch_vidrial.ops.attention.api import attention, varlen_attention

_STEP = "vidrial_step"  # the keyword that carries it through the model
_PAGED = "block_table", "read_index", "write_index"
_missing: list[str] = []


@dataclass
class _Step:
    """What all layers share in one forward. The lists have an entry for each group of layers."""

    cache: Any
    groups: list[Group]
    no_mask: Tensor
    q_offsets: Tensor
    kv_offsets: list[Tensor]
    tables: Tensor | None  # if each request has one new token
    kv_lengths: list[Tensor]


def is_paged(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _PAGED)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: object,
    bias: Tensor | None,
    options: dict[str, Any],
    **settings: Any,
) -> Tensor:
    """Takes (1, H, T, D), and returns (1, T, H, D). `settings` are those of `tv.attention`."""
    step: _Step | None = options.get(_STEP)
    if step is None:
        _check_wrappers()
        name = next(name for name in _PAGED if options.get(name) is not None)
        raise refusal(f"a paged cache through `{name}`, outside continuous batching")
    if bias is not None or (mask is not None and mask is not step.no_mask):
        raise refusal(f"continuous batching with the mask or bias of {type(module).__name__}")
    layer = module.layer_idx
    group = layout.group_of(step.cache, layer)
    k, v = layout.update(step.cache, layer, key, value, options)
    if step.tables is None:
        keys = step.groups[group].window
        window = None if keys is None else (keys - 1, 0)
        q, offsets = query.squeeze(0).transpose(0, 1), (step.q_offsets, step.kv_offsets[group])
        out = varlen_attention(q, k, v, *offsets, causal=True, window=window, **settings)
        return cast(Tensor, out)[None].contiguous()
    k, v = (x.transpose(1, 2) for x in layout.pages(step.cache, layer))
    table, lengths = step.tables[group], step.kv_lengths[group]
    out = attention(query.transpose(0, 2), k, v, page_table=table, kv_lengths=lengths, **settings)
    return cast(Tensor, out).permute(2, 0, 1, 3).contiguous()


def _new_slots(group: Group, table: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
    """Where in the cache each request's new token belongs."""
    slots = positions if group.window is None else positions % group.window
    pages = table.gather(1, slots[:, None] // group.page_size)[:, 0]
    return (
        slots.remainder(group.page_size)
        .add(pages, alpha=group.page_size)
        .where(lengths > 0, group.trash_slot)
    )


def _with_step(batch: dict[str, Any]) -> dict[str, Any]:
    """A model's arguments. This runs within the step's CUDA graph."""
    groups, tables = layout.groups(batch["cache"]), batch["block_table"]
    offsets, positions = batch["cu_seq_lens_k"], batch["position_ids"][0]
    offsets = [offsets[x.layer_type] if isinstance(offsets, dict) else offsets for x in groups]
    # A model builds no mask if it is given one of four dimensions. This one broadcasts to nothing.
    no_mask = positions.new_empty((0, 0, 0, 1), dtype=torch.bool)
    lengths = [] if tables is None else [x.diff() for x in offsets]
    step = _Step(batch["cache"], groups, no_mask, batch["cu_seq_lens_q"], offsets, tables, lengths)
    batch = batch | {_STEP: step, "attention_mask": no_mask}
    if tables is None:
        return batch
    # With a table the cache leaves the writing to the kernel. With these it writes, and reads none.
    wide = positions.long()
    slots = [_new_slots(x, tables[i], wide, lengths[i]) for i, x in enumerate(groups)]
    return batch | {"block_table": None, "write_index": slots, "read_index": [x[:0] for x in slots]}


def _is_ours(config: Any) -> bool:
    return config is not None and config.get_text_config()._attn_implementation == NAME


def _check_wrappers() -> None:
    if _missing:
        raise RuntimeError(
            f'continuous batching with attn_implementation="{NAME}" needs {", ".join(_missing)}, '
            f'which transformers {transformers.__version__} lacks: use "sdpa"'
        )


def _keep_back_end(original: Any, manager: Any, model: Any, *rest: Any, **named: Any) -> None:
    if _is_ours(model.config):
        _check_wrappers()
    else:
        original(manager, model, *rest, **named)


def _needs_no_mask(original: Any, config: Any = None, *rest: Any, **named: Any) -> bool:
    return _is_ours(config) or original(config, *rest, **named)


def _keep_block_tables(original: Any, config: Any, *rest: Any, **named: Any) -> None:
    if not _is_ours(config):
        original(config, *rest, **named)


def _new_cache(
    original: Any, self: Any, config: Any, continuous_batching_config: Any, *rest: Any, **named: Any
) -> None:
    init = functools.partial(original, self, config, continuous_batching_config, *rest, **named)
    if _is_ours(config):
        # The manager then zeroes this width for sliding layers, and may make another cache.
        self.config, options = config, continuous_batching_config
        width = vars(options).setdefault("_vidrial_width", options.max_blocks_per_request)
        options.max_blocks_per_request = width
        layout.initialize(init, self, options)
    else:
        init()


def _forward(
    original: Any, runner: Any, model: Any, batch_data: Any, *rest: Any, **named: Any
) -> Any:
    ours = runner.cache.config._attn_implementation == NAME
    return original(runner, model, _with_step(batch_data) if ours else batch_data, *rest, **named)


def _after_its_inputs(original: Any, runner: Any, *rest: Any, **named: Any) -> Any:
    """Unless it overlaps steps, transformers writes a step's inputs on another stream, and does not
    wait for that. On a busy GPU, the step would read those of the last one."""
    stream = runner.inputs_and_outputs.compute_stream
    if runner.cache.config._attn_implementation == NAME and stream is not None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
    return original(runner, *rest, **named)


def _wrap(path: str, wrapper: Callable[..., Any], *names: str) -> None:
    """Wraps the first of `names` that this release has. With none, only our batching fails."""
    try:
        owner = pkgutil.resolve_name(f"transformers.generation.continuous_batching.{path}")
        name = next(name for name in names if hasattr(owner, name))
    except (ImportError, AttributeError, StopIteration):
        _missing.append(f"{path}.{names[0]}")
        return
    original = getattr(owner, name)

    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    setattr(owner, name, functools.update_wrapper(wrapped, original))


def install() -> None:
    _wrap("continuous_api.ContinuousBatchingManager", _keep_back_end, "switch_to_cb_friendly_attn")
    _wrap("initialization", _needs_no_mask, "is_flash_attention_requested")
    if hasattr(cache, "is_flash_attention_requested"):  # 5.17 would set memory aside for masks
        _wrap("cache", _needs_no_mask, "is_flash_attention_requested")
    checks = "ensure_block_table_is_available", "ensure_decode_fast_path_is_available"
    _wrap("initialization", _keep_block_tables, *checks)
    _wrap("cache.PagedAttentionCache", _new_cache, "__init__")
    _wrap("model_runner.ModelRunner", _forward, "_forward_process_and_sample")
    _wrap("model_runner.ModelRunner", _after_its_inputs, "compute_batch")
