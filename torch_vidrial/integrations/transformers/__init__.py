"""Importing this package registers `attn_implementation="vidrial"` with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.moe import ExpertsInterface

from torch_vidrial.integrations.transformers import (
    continuous_batching,
    experts,
    mask_functions,
    masks,
)
from torch_vidrial.integrations.transformers.attention import attention_function
from torch_vidrial.integrations.transformers.refusals import NAME

AttentionInterface.register(NAME, attention_function)
ExpertsInterface.register(NAME, experts.experts_function)
continuous_batching.install()
# Without a mask function of the same name, transformers would pass no mask, and so no padding.
AttentionMaskInterface.register(NAME, masks.mask_function)
mask_functions.label()
masking_utils._preprocess_mask_arguments = masks.with_documents(
    masking_utils._preprocess_mask_arguments
)
