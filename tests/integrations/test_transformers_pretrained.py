"""A pretrained model's logits and greedy text, against its eager attention. It is 270 MB."""

import copy

import pytest
import torch
import transformers
from test_transformers import assert_as_accurate
from watching import expect_our_op

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Monday, Tuesday, Wednesday,", "The first ten numbers are 1, 2, 3, 4, 5,"]


@pytest.mark.slow
@pytest.mark.kernels
@torch.no_grad()
@pytest.mark.emulates(0)
def test_logits_and_greedy_text(device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        plain = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.bfloat16, attn_implementation="eager"
        ).to(device)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    ours, exact = copy.deepcopy(plain), copy.deepcopy(plain).float()
    ours.set_attn_implementation("vidrial")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    live = inputs["attention_mask"].bool()
    with expect_our_op():
        logits = ours(**inputs).logits
    assert_as_accurate(logits[live], *(model(**inputs).logits[live] for model in (plain, exact)))

    texts = [
        tokenizer.batch_decode(
            model.generate(**inputs, max_new_tokens=3, do_sample=False), skip_special_tokens=True
        )
        for model in (ours, exact)
    ]
    assert texts[0] == texts[1] and "Thursday, Friday" in texts[0][0]
