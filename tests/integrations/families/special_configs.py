"""What shrinking by name does not get right, by the config class's name less "Config"."""

from transformers import PeVideoEncoderConfig, ViTConfig

RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 32, 64],
    "depths": [1, 1, 1, 1],
    "out_features": ["stage2", "stage3", "stage4"],
}
HYBRID = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 256,
    "attention_head_dim": 128,
}
TRACKER = {
    "image_size": 128,
    "memory_attention_rope_feat_sizes": [8, 8],
    "memory_attention_rope_k_sizes": [4, 4],
    "perceiver_resampler_num_latents_2d": 16,
    "perceiver_resampler_hidden_size": 64,
    "perceiver_resampler_attention_head_dim": 32,
    "memory_encoder_hidden_size": 128,
}
VIDEO = {"vision_config": ViTConfig(num_labels=16)}
SERIES = {
    "prediction_length": 6,
    "context_length": 12,
    "lags_sequence": [1],
    "num_time_features": 1,
}

# Passed to the constructor.
ARGUMENTS = {
    **{name: {"backbone_config": RESNET} for name in ("Detr", "ConditionalDetr", "DeformableDetr")},
    "Informer": SERIES,
    "TimeSeriesTransformer": SERIES,
    "Bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "Jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "GraniteMoeHybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "Lfm2Moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "HrmText": {"num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 2},
    # Their defaults take a backbone from timm.
    "EdgeTam": {"vision_config": {"model_type": "sam2_vision_model"}},
    "EdgeTamVideo": {"vision_config": {"model_type": "sam2_vision_model"}},
    "Xmod": {"default_language": "en_XX"},
    "VJEPA2": {"crop_size": 64, "frames_per_clip": 4},
    "DiffusionGemma": {"text_config": {}, "vision_config": {"model_type": "gemma4_vision"}},
    "PeVideoEncoder": VIDEO,
    "PeAudioVideoEncoder": {"video_config": {"model_type": "pe_video_encoder", **VIDEO}},
    "PeVideo": {"video_config": PeVideoEncoderConfig(**VIDEO)},
    "Vivit": {"num_frames": 2},
    "Yolos": {"image_size": [64, 64]},
    "PatchTSMixer": {"self_attn": True},
    "Chameleon": {"vocabulary_map": {"<image>": 3}},
    "Emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
}

SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# Set after shrinking, wherever such a config is a part.
OVERRIDES = {
    "Gemma4Text": SHARED_KEYS,
    "Gemma4UnifiedText": SHARED_KEYS,
    "Gemma4Audio": {"subsampling_conv_channels": [128, 32]},
    "BailingHybrid": {"num_expert_group": 1},
    "Blip2": {"image_token_index": 3},
    "Blt": {
        "num_hidden_layers": 2,
        "global_config.hidden_size": 256,
        "global_config.head_dim": 128,
        "encoder_config.hidden_size_global": 256,
        "decoder_config.hidden_size_global": 256,
    },
    "Dots3NoteAudio": {"conv_output_size": 2048},
    "LwDetrViT": {
        "image_size": 128,
        "window_block_indices": [0],
        "stage_names": ["stem", "stage1", "stage2"],
        "_out_features": ["stage2"],
        "_out_indices": [2],
    },
    "RfDetrDinov2": {
        "window_block_indexes": [0],
        "stage_names": ["stem", "stage1", "stage2"],
        "_out_features": ["stage2"],
        "_out_indices": [2],
    },
    "LightGlue": {
        "intermediate_size": 256,
        "descriptor_dim": 128,
        "keypoint_detector_config.max_keypoints": 16,
        "keypoint_detector_config.descriptor_decoder_dim": 128,
    },
    "PPOCRV5ServerRec": {"hidden_size": 16},
    "PPOCRV6SmallRec": {"hidden_size": 16},
    "Sam2HieraDet": {
        "hidden_size": 16,
        "embed_dim_per_stage": [16, 32, 64, 128],
        "blocks_per_stage": [1, 1, 2, 1],
        "global_attention_blocks": [3],
        "image_size": [128, 128],
    },
    "Sam2Vision": {
        "backbone_channel_list": [128, 64, 32, 16],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
    },
    "Sam3Vision": {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    "Sam3LiteTextText": {"num_hidden_layers": 3},
    "VideoPrismVision": {"num_frames": 2},
    "Sam2Video": TRACKER,
    "EdgeTamVideo": TRACKER,
    "Sam3TrackerVideo": {**TRACKER, "image_size": 112},
    "Zamba": HYBRID,
    "Zamba2": {**HYBRID, "mamba_headdim": 32, "hybrid_layer_ids": [1, 2]},
    "LwDetr": {
        "projector_scale_factors": [1.0],
        "projector_in_channels": [128],
        "projector_out_channels": 128,
        "num_feature_levels": 1,
    },
    "VitPoseBackbone": {"num_experts": 1},
    "CohereCompassText": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [12, 10, 10],
            }
        }
    },
    "DeepseekOcr2Text": {"mlp_layer_types": ["dense", "dense"]},
    "DeepseekOcr2SamVision": {"downsample_channels": [32, 128]},
    "UnlimitedOcrSamVision": {"downsample_channels": [32, 128]},
    "Dory": {
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "FalconH1": {"mamba_d_ssm": 256},
    "Florence2Vision": {
        "embed_dim": [16, 32, 64, 128],
        "num_heads": [1, 1, 2, 2],
        "num_groups": [1, 1, 2, 2],
        "window_size": 4,
    },
    "Glm5NextText": {"index_topk": 8, "index_kpool": 2},
    "HrmText": {"num_hidden_layers": 3, "num_layers_per_stack": 1},
    "HunYuanVLText": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8] * 4}
    },
    "Llama4Vision": {"intermediate_size": 512, "projector_input_dim": 128},
    "MllamaVision": {"intermediate_layers_indices": [0]},
    "MllamaText": {"cross_attention_layers": [1]},
    "MoonshineStreaming": {"num_key_value_heads": 2},
    "NemotronH": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "NeuCodec": {"encoder_hidden_size": 4, "quantization_dim": 256},
    "Xcodec2": {"encoder_hidden_size": 4, "quantization_dim": 256},
    "Qwen3OmniMoeTalkerText": {"shared_expert_intermediate_size": 64},
    "Qwen4ExpText": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "SamPromptEncoder": {"image_embedding_size": 8},
    "SamHQPromptEncoder": {"image_embedding_size": 8},
    "Sapiens2": {"num_key_value_heads_per_layer": [2, 1]},
    "Gemma3nText": {
        **SHARED_KEYS,
        "intermediate_size": [64] * 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "RecurrentGemma": {"num_hidden_layers": 3},
    "Mimi": {"upsample_groups": 128},
    "DbrxAttention": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "OwlViTText": {"max_position_embeddings": 32},
    "Owlv2Text": {"max_position_embeddings": 32},
    "Swin": {"embed_dim": 16, "hidden_size": 128, "num_heads": [1, 1, 2, 2], "image_size": 224},
    "ClapAudio": {"patch_embeds_hidden_size": 16},
    "Dac": {"encoder_hidden_size": 8, "decoder_hidden_size": 32},
    "LayoutLMv3": {"coordinate_size": 16, "shape_size": 32},
    "Step3p7Text": {"sliding_window": 8},
    "Pix2StructText": {"initializer_range": 0.02},
}
