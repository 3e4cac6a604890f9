"""Every family that does not simply agree with eager attention, and why."""

import transformers

OLDEST = transformers.__version__.startswith("5.17.")

SPARSE = [
    "axk2",
    "deepseek_v32",
    "dots3_note",
    "glm_moe_dsa",
    "hy_v4",
    "hy_v4_vl",
    "mistral_large4",
    "qwen4",
    "qwen4_moe",
]
if not OLDEST:  # which puts their selection into the mask
    SPARSE += ["glm5_next", "qwen4_exp"]

# A part of the message with which the family's language model is refused.
REFUSED = {
    **dict.fromkeys(SPARSE, "sparse attention"),
    **dict.fromkeys(["inkling2", "inkling2_loop"], "`sinks`"),
}
REFUSED_AT_TIMES = {"llama4": "attention_chunk_size"}

UNBUILDABLE = {
    "esmfold2": "its inputs are the features of a protein's atoms, which no config gives",
    "weathernext2": "its graph of the globe comes from a checkpoint",
}
if OLDEST and not transformers.utils.is_timm_available():
    UNBUILDABLE["pe_audio_video"] = "its config needs timm"

# Attention classes, in families that otherwise agree, which no run brings to our function.
UNREACHED = {
    "Emu3VQVAEAttentionBlock": "it is in the image tokenizer, which has no forward",
    "Exaone4_5_Attention": "no model uses it",
    "Kosmos2_5VisionAttention": "it looks the name up wrongly, and so always runs eager",
}

# Their eager attention misreads a bool mask, or cannot be chosen, so "sdpa" is the judge.
EAGER_IS_BROKEN = {
    "NemotronAsrStreamingEncoder",
    "Qwen2_5OmniToken2WavDiTModel",
    "SeamlessM4Tv2SpeechEncoder",
}

# With left padding, these pool, convolve or scan over queries that see no key. Eager attention
# gives those a mean of all values, and we give zeros, so the test fills them as eager does.
READS_PADDING = {
    "Aimv2Model",
    "BltForCausalLM",
    "BltModel",
    "CLIPModel",
    "CLIPSegModel",
    "CsmDepthDecoderForCausalLM",
    "DiaForConditionalGeneration",
    "DiffusionGemmaModel",
    "FalconH1ForCausalLM",
    "FalconH1Model",
    "InklingForCausalLM",
    "InklingForConditionalGeneration",
    "InklingTextModel",
    "MetaClip2Model",
    "MiniMaxForCausalLM",
    "MiniMaxModel",
    "MusicgenForCausalLM",
    "MusicgenMelodyForCausalLM",
    "Nemotron3_5TranscribeForConditionalGeneration",
    "OwlViTModel",
    "Owlv2Model",
    "PeAudioModel",
    "PeVideoModel",
    "VideoPrismTextModel",
    "VoxtralRealtimeEncoder",
    "Zamba2ForCausalLM",
    "Zamba2Model",
    "ZambaForCausalLM",
    "ZambaModel",
    "ZayaForCausalLM",
    "ZayaModel",
}
