"""An adapter's tensors and config, as `PeftModel.from_pretrained` wants them."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._files import peft
from casckpt._files.catalog import NamedTensor
from casckpt._files.formats.json import parse_object
from casckpt._format.contents import Contents, Tree, Typed

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."


def the_adapter(names: Collection[str]) -> str | None:
    """The name of the one adapter that these tensors have, or None if PEFT has named them for a file already."""
    found = list(peft.adapters(names))
    if len(found) > 1:
        raise UsageError(f"the model has the adapters {', '.join(map(repr, found))}; pick one: --only '*.{found[0]}'")
    if not found and not any(_PREFIX in name or name == "prompt_embeddings" for name in names):
        raise NotFoundError("none of these tensors belongs to a PEFT adapter; name the model with --only")
    return found[0] if found else None


def adapter_entries(
    entries: dict[str, NamedTensor], adapter: str | None, config: dict[str, Any]
) -> dict[str, NamedTensor]:
    """Of a whole state's tensors, the adapter's, under their names in a file."""
    if adapter is None:
        return {_from_prefix(key): entry for key, entry in entries.items() if _PREFIX in key or "." not in key}
    names = peft.adapters(entries)[adapter]
    if config.get("bias", "none") != "none":
        layers = {key.rpartition(".lora_")[0] for key in names}
        biases = (key for key in entries if key.endswith(".bias") and key not in names)
        names |= {key: key for key in biases if config["bias"] == "all" or key.rpartition(".base_layer")[0] in layers}
    renamed = {_from_prefix(name): entries[key] for key, name in names.items()}
    if len(renamed) < len(names):
        raise UsageError("the state holds the adapter more than once; name one model with --only")
    return renamed


def _from_prefix(name: str) -> str:
    """Drops what the state put before the model. A model that was adapted in place gains PEFT's own prefix."""
    return name if name == "prompt_embeddings" else _PREFIX + name.split(_PREFIX, 1)[-1]


def parse_config(data: bytes | str) -> dict[str, Any]:
    try:
        return parse_object(data)
    except ValueError:
        raise UsageError(f"the step's {CONFIG} is not valid JSON; export as safetensors instead") from None


def saved_config(contents: Contents, adapter: str | None) -> dict[str, Any]:
    """The adapter's config: the one that was saved with the model, or else one in the run's config."""
    found = [parse_config(str(config[adapter])) for config in _with_models(contents.tree) if adapter in config]
    for config in found or _configs_in(contents.config):
        return parse_object(json.dumps(config, default=_as_json)) | {"inference_mode": True}
    raise UsageError(
        f"the step has no {CONFIG}, and an adapter's scale cannot be told from its tensors; "
        "save the PEFT model itself, not its state dict, or pass Run(config=lora_config)"
    )


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _with_models(tree: Tree) -> Iterator[dict[Any, Any]]:
    if isinstance(tree, Typed) and isinstance(tree.meta, dict) and isinstance(configs := tree.meta.get("peft"), dict):
        yield configs
    elif isinstance(tree, Typed):
        yield from _with_models(tree.value)
    elif isinstance(tree, dict):
        for value in tree.values():
            yield from _with_models(value)


def _configs_in(config: Tree) -> list[dict[Any, Any]]:
    if not isinstance(config, dict):
        return []
    return [config] if "peft_type" in config else [found for value in config.values() for found in _configs_in(value)]
