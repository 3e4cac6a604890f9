"""Which families the installed transformers has, and which of their classes are run."""

import functools
import importlib.util
import inspect
import re
from pathlib import Path

import transformers
from torch import nn

CAUSAL = "ForCausalLM", "LMHeadModel", "GenerationDecoder"
# Of the other classes of a config, the first of these: a head adds little but ways to fail.
ENDINGS = "ForConditionalGeneration", "Model", "Encoder", ""
# These hold attention that the chosen class of their config does not run.
ALSO = {
    "DecisionTransformerGPT2Model",
    "PPOCRV5MobileRecForTextRecognition",
    "PPOCRV5ServerRecForTextRecognition",
    "PPOCRV6SmallRecForTextRecognition",
    "SeamlessM4TSpeechEncoder",
    "SeamlessM4Tv2Model",
    "SeamlessM4Tv2SpeechEncoder",
    "VJEPA2ForVideoClassification",
}
# These are causal only by the mask that their parent passes, and are run through it.
PARTS = {"BltGlobalTransformer", "BltLocalDecoder", "BltLocalEncoder"}


def _uses_the_registry(source):
    builds_masks_for_others = "AutoModel." in source and re.search(
        r"create_\w*causal_mask\(", source
    )
    return "ALL_ATTENTION_FUNCTIONS" in source or bool(builds_masks_for_others)


@functools.cache
def families():
    """Maps a name to its modeling module's name. Nothing is imported."""
    files = sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"))
    return {
        file.stem.removeprefix("modeling_"): f"transformers.models.{file.parent.name}.{file.stem}"
        for file in files
        if _uses_the_registry(file.read_text(encoding="utf-8"))
    }


def picks_queries(family):
    """A detector keeps its best proposals, so in 16 bits a near tie changes its whole output."""
    source = Path(importlib.util.find_spec(families()[family]).origin).read_text(encoding="utf-8")
    return "num_queries" in source and "topk(" in source


def _rank(model_class):
    name = model_class.__name__
    return next(i for i, ending in enumerate(ENDINGS) if name.endswith(ending)), len(name)


def _defined(family, base):
    module = importlib.import_module(families()[family])
    classes = (x for x in vars(module).values() if isinstance(x, type) and issubclass(x, base))
    return [x for x in dict.fromkeys(classes) if x.__module__ == module.__name__]


def config_class(model):
    """A tower may inherit the whole model's `config_class`."""
    named = inspect.get_annotations(model.__init__).get("config")
    is_a_config = isinstance(named, type) and issubclass(named, transformers.PreTrainedConfig)
    return (
        named if is_a_config and named is not transformers.PreTrainedConfig else model.config_class
    )


def model_classes(family):
    """For each config, so for each tower too: its causal language model, and one other."""
    groups = {}
    for model in _defined(family, transformers.PreTrainedModel):
        if model.forward is not nn.Module.forward and config_class(model) is not None:
            groups.setdefault((config_class(model), model.__name__.endswith(CAUSAL)), []).append(
                model
            )
    chosen = [min(group, key=_rank) for group in groups.values()]
    also = [x for group in groups.values() for x in group if x.__name__ in ALSO]
    return [x for x in chosen if x.__name__ not in PARTS] + also


def attention_classes(family):
    """Those that call the registry. Each must be seen to call our function."""
    return {
        layer
        for layer in _defined(family, nn.Module)
        for method in vars(layer).values()
        if inspect.isfunction(method)
        and "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(method).__code__.co_names
    }
