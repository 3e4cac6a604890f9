"""Every family of transformers agrees with eager attention, or is refused with a reason.

A seeded sample runs by default, and all of them with TORCH_VIDRIAL_EVERY_FAMILY=1.
"""

import hashlib
import os

import pytest
import torch
from families import catalog, comparison, outcomes

pytestmark = [
    pytest.mark.emulates(0),
    pytest.mark.filterwarnings("ignore:::(transformers|torch).*", "ignore::FutureWarning"),
]

# Each of these once gave wrong logits, in a way of its own.
ALWAYS = "mistral", "gemma4", "pegasus_x", "align", "doge", "paligemma", "persimmon"
SEED, DRAWN = 0, 16


def sample():
    """Ordered by a hash, so that a release with more families keeps most of the sample."""
    order = sorted(catalog.families(), key=lambda x: hashlib.sha256(f"{SEED}{x}".encode()).digest())
    return sorted({*ALWAYS, "t5gemma2", "umt5", "deepseek_v32", *order[:DRAWN]})


CHOSEN = list(catalog.families()) if os.environ.get("TORCH_VIDRIAL_EVERY_FAMILY") else sample()
SERVED = [x for x in CHOSEN if x not in outcomes.REFUSED and x not in outcomes.UNBUILDABLE]


def check(family, device="cpu", dtype=torch.float32):
    report = comparison.run(family, device, dtype)
    refusal = outcomes.REFUSED.get(family) or outcomes.REFUSED_AT_TIMES.get(family)
    wrong = {
        case: verdict
        for case, verdict in report.verdicts.items()
        if verdict not in (comparison.AGREES, comparison.NOT_CALLED)
        and not (refusal and verdict.startswith("refused") and refusal in verdict)
    }
    assert not wrong
    return report


def check_agreement(family, *where):
    report = check(family, *where)
    assert comparison.AGREES in report.verdicts.values(), report.unbuilt
    assert not report.unreached - set(outcomes.UNREACHED), report.unbuilt


@pytest.mark.parametrize("family", SERVED)
def test_agrees(family):
    check_agreement(family)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "family", [x for x in sample() if x in SERVED and not catalog.picks_queries(x)]
)
@pytest.mark.gpu_cases(6)
def test_on_our_kernels(device, family):
    check_agreement(family, device, torch.bfloat16)


@pytest.mark.parametrize("family", [x for x in CHOSEN if x in outcomes.REFUSED])
def test_is_refused(family):
    report = check(family)
    assert any(verdict.startswith("refused") for verdict in report.verdicts.values()), report


@pytest.mark.parametrize("family", [x for x in CHOSEN if x in outcomes.UNBUILDABLE])
def test_cannot_be_built(family):
    assert not check(family).verdicts, "it runs now, so take it off the list"
    pytest.skip(f"{family}: {outcomes.UNBUILDABLE[family]}")


def test_a_wrong_mask_would_be_noticed(monkeypatch):
    def without_masks(q, k, v, *options):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    monkeypatch.setattr("torch_vidrial.integrations.transformers.attention._attend", without_masks)
    verdicts = comparison.run("mistral", "cpu", torch.float32).verdicts
    assert len(verdicts) > 20 and all(x.startswith("differs") for x in verdicts.values())
