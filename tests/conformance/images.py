"""A processor for a tiny multimodal model, from its classes' defaults, and an image to send."""

import inspect
import re

import torch

from tests.conformance.tiny import VOCABULARY

TEXT, LIKELIEST = "What is this?", 20
_MARK = r"""["']((?:<[^<>\s"'{}]{2,30}>|\[[A-Z_]{3,12}\])+)["'\\]"""
_KNOWN = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "boa_token": "<start_of_audio>",
    "eoa_token": "<end_of_audio>",
}
_LENDERS = {"glm_ocr": "glm46v"}  # of a processor, to a model that has none of its own
_SHARED = (
    "patch_size",
    "temporal_patch_size",
    "spatial_merge_size",
    "num_query_tokens",
    "vision_feature_select_strategy",
)
_ALWAYS = *_KNOWN.values(), "\n\n", "\n\n\n", "\n\n\n\n"


def picture():
    from PIL import Image

    pixels = torch.randint(256, (64, 64, 3), generator=torch.Generator().manual_seed(0))
    return Image.fromarray(pixels.byte().numpy())


def _placeholder(architecture):
    from vllm import ModelRegistry

    return ModelRegistry.models[architecture].load_model_cls().get_placeholder_str("image", 1)


def processor_for(model):
    """The model's config gets the processor's token ids."""
    import transformers
    from transformers.models.auto import image_processing_auto, processing_auto

    config, architecture = model.config, type(model).__name__
    lender = type(
        transformers.AutoConfig.for_model(_LENDERS.get(config.model_type, config.model_type))
    )
    kind = processing_auto.PROCESSOR_MAPPING[lender]
    placeholder = _marks(f'"{_placeholder(architecture)}"')
    marks = _marks(inspect.getsource(inspect.getmodule(kind))) + placeholder
    own = [mark for mark in placeholder if not re.search("(?i)start|begin|end|vision", mark)]
    known = _KNOWN | ({"image_token": own[0]} if own else {})
    parts = {"tokenizer": _tokenizer(inspect.getsource(kind), marks, known)}
    for name in set(kind.get_attributes()) - set(parts):
        if "tokenizer" in name:
            parts[name] = parts["tokenizer"]
            continue
        mapping = {
            "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING,
            "video_processor": transformers.VIDEO_PROCESSOR_MAPPING,
        }.get(name, transformers.FEATURE_EXTRACTOR_MAPPING)
        found = mapping[lender]
        parts[name] = _fitted(next(iter(found.values())) if type(found) is dict else found, config)
    if config.model_type == "paligemma":
        parts["image_processor"].image_seq_length = _facts(config)[0]["num_image_tokens"]
    processor = kind(**parts, **_options(kind, config))
    for level in config, config.get_text_config():
        for key in filter(re.compile(r"\w+_token_(id|index)$").match, level.to_dict()):
            word = key.rpartition("_")[0]
            token = getattr(parts["tokenizer"], word, None) or getattr(processor, word, None)
            if token is not None:
                setattr(level, key, parts["tokenizer"].convert_tokens_to_ids(str(token)))
    return processor


def _marks(source):
    runs = re.findall(_MARK, source)
    return [mark for run in runs for mark in re.findall(r"<.*?>|\[.*?\]", run)]


def _tokenizer(source, marks, known):
    """Characters, and every special token that the processor names or asks its tokenizer for."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - {
        *usual,
        "add_bos_token",
        "add_eos_token",
    }
    optional = re.findall(r"""attr\(\s*tokenizer,\s*"(\w+_token)""", source)
    names = sorted(asked - set(optional) | known.keys() & set(optional))
    names += ["audio_token"] * ("boa_token" in names)
    named = {name: known.get(name, f"<{name}>") for name in names}
    special = list(dict.fromkeys([*usual.values(), *named.values(), *marks, *_ALWAYS]))
    words = [*special[:3], *map(chr, range(3, 128)), *special[3:]][:VOCABULARY]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.add_special_tokens(words[:3] + words[128:])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **usual, extra_special_tokens=named)


def _fitted(kind, config):
    defaults, (facts, side) = kind().to_dict(), _facts(config)
    for name in "size", "crop_size", "max_image_size":
        keys = [key for key, value in dict(defaults.get(name) or {}).items() if value]
        if side and keys and not {"shortest_edge", "longest_edge"} <= set(keys):
            facts[name] = dict.fromkeys(keys, side)
    same_kind = {k: v for k, v in facts.items() if type(v) is type(defaults.get(k))}
    return kind(**defaults | same_kind)


def _options(kind, config):
    accepted = inspect.signature(kind.__init__).parameters
    return {key: value for key, value in _facts(config)[0].items() if key in accepted}


def _facts(config):
    """What processors' settings must agree with, under their names, and an image's side."""
    vision = getattr(config, "vision_config", config)
    facts = {k: v for k, v in (config.to_dict() | vision.to_dict()).items() if k in _SHARED}
    side, patch = (getattr(vision, key, None) for key in ("image_size", "patch_size"))
    side, patch = (each[0] if isinstance(each, list | tuple) else each for each in (side, patch))
    patches = side and patch and (side // patch) ** 2
    merged = getattr(config, "scale_factor", 1)
    facts |= {
        "merge_size": facts.get("spatial_merge_size"),
        "num_additional_image_tokens": int("clip" in vision.model_type),
        "num_image_tokens": patches,
        "image_seq_length": getattr(config, "mm_tokens_per_image", None),
        "image_seq_len": patches and patches // merged**2,
    }
    return {key: value for key, value in facts.items() if value is not None}, side


def in_vllm(llm):
    """The prompt as text and as tokens, and the likeliest next tokens' log-probabilities."""
    from vllm import SamplingParams

    text = llm.renderer.mm_processor.dummy_inputs.get_dummy_text({"image": 1}) + TEXT
    request = {"prompt": text, "multi_modal_data": {"image": picture()}}
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=LIKELIEST, detokenize=False)
    (output,) = llm.generate(request, params, use_tqdm=False)
    logprobs = [each.logprob for each in output.outputs[0].logprobs[0].values()]
    return text, output.prompt_token_ids, torch.tensor(logprobs)


def in_transformers(folder, architecture, text, tokens):
    """The same log-probabilities, or None if its processor makes another prompt of the text."""
    import transformers

    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        images=picture(), text=text, return_tensors="pt"
    )
    if inputs["input_ids"][0].tolist() != tokens:
        return None
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = getattr(transformers, architecture).from_pretrained(folder, **options)
    with torch.no_grad():
        return (
            model(**inputs.to(torch.float32)).logits[0, -1].log_softmax(-1).topk(LIKELIEST).values
        )
