"""Translates the names of a PEFT adapter's tensors in a model into those that they have in a file."""

import re
from collections.abc import Iterable

_PREFIXES = "lora|ia3|vera|oft|boft|hada|lokr|loha|fourierft|hra|bone|vblora|randlora|c3a|miss|shira|trainable_tokens"
_IN_MODEL = re.compile(rf"(.*\.(?:(?:{_PREFIXES})_\w+|modules_to_save))\.([^.]+)(\..+)?")
_PROMPT = re.compile(r"(?:.*\.)?prompt_encoder\.([^.]+)\.embedding\.weight")
_WRAPPERS = re.compile(r"^module\.|(?<![^.])_orig_mod\.")


def adapters(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """Returns, for each adapter in a model's state dict, a map from its names in the model to those in a file."""
    found: dict[str, dict[str, str]] = {}
    for key in keys:
        plain = _WRAPPERS.sub("", key)
        if match := _PROMPT.fullmatch(plain):
            found.setdefault(match[1], {})[key] = "prompt_embeddings"
        elif (match := _IN_MODEL.fullmatch(plain)) and match[2] not in ("weight", "bias"):
            layer, rest = match[1].removesuffix(".modules_to_save"), match[3] or ""
            found.setdefault(match[2], {})[key] = layer if layer.endswith("magnitude_vector") else layer + rest
    return found
