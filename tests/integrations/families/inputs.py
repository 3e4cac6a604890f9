"""Inputs for a model, from the names in its signature and the sizes in its config."""

import inspect

import torch

from families import special_inputs

BATCH, LENGTH, PADDING = 2, 20, 7


def parameters(model):
    return inspect.signature(model.forward).parameters


def field(config, *names, default=None):
    """The first of `names` that the config or one of its parts sets."""
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    found = (getattr(part, name, None) for part in parts for name in names)
    value = next((value for value in found if value), default)
    return value[-1] if isinstance(value, list | tuple) else value


def tokens(*shape):
    return torch.randint(10, 30, shape or (BATCH, LENGTH))


def _images(model):
    config, names = model.config, parameters(model)
    patch = field(config, "patch_size", default=16)
    channels = field(config, "num_channels", "in_channels", default=3)
    name = next((name for name in names if name.startswith("pixel_values")), "hidden_states")
    if grid := next((name for name in names if "grid_thw" in name), None):
        grids = {grid: torch.tensor([[1, 4, 4], [1, 4, 8]])}
        if "merge_sizes" in names:
            grids["merge_sizes"] = torch.tensor([1, 1])
        frames = field(config, "temporal_patch_size", "patch_temporal", default=1)
        yield {name: torch.randn(48, channels * frames * patch**2), **grids}
        yield {name: torch.randn(48, channels, patch, patch), **grids}
        yield {name: torch.randn(1, 48, channels, patch, patch), **grids}
    if "Keypoint" in type(model).__name__:
        yield {name: torch.rand(1, 2, 3, 64, 64)}
    if "target_sizes" in names:
        yield {
            name: torch.randn(1, channels, patch, 32 * patch),
            "target_sizes": torch.full((2, 2), 4),
        }
    if name in names and name != "hidden_states":
        side = field(config, "image_size", default=128)
        yield {name: torch.randn(BATCH, channels, side, side)}
        frames = field(config, "num_frames", "frames_per_clip", default=2)
        yield {name: torch.randn(BATCH, frames, channels, side, side)}
        yield {name: torch.randn(BATCH, (side // patch) ** 2, channels * patch**2)}


def _sounds(model):
    config, names = model.config, parameters(model)
    bins = field(config, "num_mel_bins", "feature_projection_input_dim", "input_dim", default=80)
    if "input_features" in names:
        frames = 2 * field(config, "max_source_positions", default=32)
        if "feature_lens" in names:
            yield {
                "input_features": torch.randn(bins, 250),
                "feature_lens": torch.tensor([150, 100]),
            }
        for shape, length in ((bins, frames), frames), ((64, bins), 64), ((bins, 200), 200):
            features = {"input_features": torch.randn(BATCH, *shape)}
            if "input_features_mask" in names:
                features["input_features_mask"] = torch.ones(BATCH, length, dtype=torch.long)
            yield features
    if "input_values" in names:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 6400)}


def candidates(model):
    """Likely inputs, of which the first that eager attention accepts is used."""
    names = parameters(model)
    text = {"input_ids": tokens()} if "input_ids" in names else {}
    target = (
        {"decoder_input_ids": tokens(BATCH, LENGTH - 5)} if "decoder_input_ids" in names else {}
    )
    if given := special_inputs.INPUTS.get(type(model).__name__):
        yield text | target | given(model.config)
        return
    if getattr(model.config, "add_cross_attention", False) and "encoder_hidden_states" in names:
        yield text | {"encoder_hidden_states": torch.randn(BATCH, 9, model.config.hidden_size)}
    if text:
        yield text | target
    for other in (*_images(model), *_sounds(model)):
        yield other | text | target
        if text:
            yield other | target
    width = field(model.config, "hidden_size", default=1)
    for name in "inputs_embeds", "hidden_states":
        if name in names:
            yield {name: torch.randn(BATCH, LENGTH, width)} | target
