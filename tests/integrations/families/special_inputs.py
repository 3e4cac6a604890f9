"""Inputs that cannot be derived, by the model class's name."""

import torch
from torch import ones, randint, randn


def _series(config):
    return {
        "past_values": randn(2, 13),
        "past_time_features": randn(2, 13, 1),
        "past_observed_mask": ones(2, 13),
        "future_values": randn(2, 6),
        "future_time_features": randn(2, 6, 1),
    }


def _image(config):
    return {"pixel_values": randn(2, 3, config.image_size, config.image_size)}


def _cameras(config):
    ids = randint(10, 30, (2, 84))
    ids[:, :64] = config.vlm_config.image_token_id
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "pixel_values": _image(config.vlm_config.vision_config)["pixel_values"][:, None],
        "pixel_attention_mask": ones(2, 1, dtype=bool),
        "noise": randn(2, config.chunk_size, config.max_action_dim),
        "timestep": torch.rand(2),
    }


def _speech(config):
    return {"input_values": randn(2, 1, 6400), "input_features": randn(2, 20, 160)}


def _unpadded(config):
    if config.model_type == "kyutai_speech_to_text":
        return {
            "input_ids": randint(30, (2, 20, 1 + config.num_codebooks)),
            "attention_mask": ones(2, 20, dtype=int),
        }
    return {"attention_mask": ones(2, 20, dtype=int)}


def _patches(config):
    return {
        "flattened_patches": torch.cat(
            [randint(1, 5, (2, 16, 2)), randn(2, 16, config.patch_embed_hidden_size)], 2
        )
    }


# Beside the token ids that a signature names.
INPUTS = {
    "ASTModel": lambda c: {"input_values": randn(2, c.max_length, c.num_mel_bins)},
    "InformerModel": _series,
    "TimeSeriesTransformerModel": _series,
    "PatchTSTModel": lambda c: {"past_values": randn(2, c.context_length, 1)},
    "PatchTSMixerModel": lambda c: {"past_values": randn(2, c.context_length, 1)},
    "TimesFm2_5Model": lambda c: {"past_values": randn(2, 256)},
    "TimesFmModel": lambda c: {
        "past_values": randn(2, 256),
        "past_values_padding": torch.zeros(2, 256),
        "freq": randint(2, (2, 1)),
    },
    "Blip2ForConditionalGeneration": lambda c: _image(c.vision_config),
    "Blip2QFormerModel": lambda c: {
        "query_embeds": randn(2, 5, c.hidden_size),
        "encoder_hidden_states": randn(2, 9, c.encoder_hidden_size),
    },
    "DeepseekOcr2VisionEncoder": lambda c: {
        "inputs_embeds": randn(2, 16, c.hidden_size),
        "num_patches": 8,
    },
    "DiaForConditionalGeneration": lambda c: {"decoder_input_ids": randint(30, (2, 15, 9))},
    "Dots3NoteAudioModel": lambda c: {
        "input_features": randn(2, 128, 64),
        "chunk_sample_lengths": torch.tensor([64, 40]) * 160,
    },
    "FunAsrNanoEncoder": lambda c: {
        "input_features": randn(2, 20, 560),
        "input_features_mask": ones(2, 20, dtype=int),
    },
    "Gemma4VisionModel": lambda c: {
        "pixel_values": randn(2, 36, 768),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(
            2, -1, -1
        ),
    },
    "GraniteSpeech5Encoder": lambda c: {"input_features": randn(2, 64, 320)},
    "IdeficsModel": lambda c: {
        "image_encoder_embeddings": randn(2, 1, 5, c.vision_config.embed_dim),
        "image_attention_mask": ones(2, 20, 1, dtype=int),
    },
    "Idefics2PerceiverResampler": lambda c: {
        "context": randn(2, 9, c.hidden_size),
        "attention_mask": ones(2, 9, dtype=int),
    },
    "Kosmos2_5VisionModel": _patches,
    "Pix2StructVisionModel": _patches,
    "LiquidCodecEncoderModel": lambda c: {"input_features": randn(2, 1923, 64)},
    "MllamaVisionModel": lambda c: {
        "pixel_values": randn(1, 1, 4, 3, c.image_size, c.image_size),
        "aspect_ratio_ids": ones(1, 1, dtype=int),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 0, 0]]]),
    },
    "MllamaTextModel": lambda c: {"cross_attention_states": randn(2, 9, c.hidden_size)},
    "Florence2VisionBackbone": lambda c: {"hidden_states": randn(2, 3, 128, 128)},
    "NeuCodecModel": _speech,
    "Xcodec2Model": _speech,
    "PeAudioVideoEncoder": lambda c: {
        "input_values": randn(2, 1, 7680),
        "pixel_values_videos": randn(2, 3, 3, 128, 128),
    },
    "PeVideoEncoder": lambda c: {"pixel_values_videos": randn(2, 3, 3, 128, 128)},
    "VJEPA2Model": lambda c: {"pixel_values_videos": randn(2, 4, 3, 64, 64)},
    "VJEPA2ForVideoClassification": lambda c: {"pixel_values_videos": randn(2, 4, 3, 64, 64)},
    "VoxtralRealtimeTextModel": lambda c: {"t_cond": randn(1, c.hidden_size)},
    # Without a mask, their eager attention is not causal in transformers 5.17.
    **dict.fromkeys(
        [
            "MoshiModel",
            "MoshiForCausalLM",
            "MoshiForConditionalGeneration",
            "KyutaiSpeechToTextForConditionalGeneration",
        ],
        _unpadded,
    ),
    "Sam2VideoModel": lambda c: {"video": randn(2, 3, 128, 128)},
    "EdgeTamVideoModel": lambda c: {"video": randn(2, 3, 128, 128)},
    "Sam3TrackerVideoModel": lambda c: {"video": randn(2, 3, 112, 112)},
    "PI0ForConditionalGeneration": lambda c: {**_cameras(c), "state": randn(2, c.max_state_dim)},
    "PI05ForConditionalGeneration": lambda c: _cameras(c),
    "SeamlessM4TSpeechEncoder": lambda c: {"input_features": randn(2, 64, 160)},
    "MuseGlimmerAssistantModel": lambda c: {
        "attention_mask": ones(2, 25, dtype=int),
        "noise_embeds": randn(2, 16, c.hidden_size),
        "context_hidden_states": randn(2, 9, c.hidden_size * len(c.target_layer_ids)),
    },
    "Phi4MultimodalAudioModel": lambda c: {"hidden_states": randn(2, 160, 80), "mask": None},
    "PPDocLayoutV2ReadingOrder": lambda c: {
        "boxes": randint(100, (2, 9, 2)).repeat(1, 1, 2) + torch.tensor([0, 0, 9, 9]),
        "labels": randint(3, (2, 9)),
        "mask": ones(2, 9, dtype=bool),
    },
    "Qwen2_5OmniToken2WavDiTModel": lambda c: {
        "hidden_states": randn(1, 60, 80),
        "condition_vector": randn(1, 40, 80),
        "speaker_embedding": randn(1, 60, 192),
        "quantized_code": randint(30, (1, 30)),
        "time_step": torch.rand(1),
    },
    "Siglip2VisionModel": lambda c: {
        "pixel_values": randn(2, 16, 768),
        "pixel_attention_mask": (torch.arange(16) < torch.tensor([[16], [12]])).int(),
        "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
    },
    "UdopForConditionalGeneration": lambda c: {"bbox": torch.rand(2, 20, 4)},
}
