"""Separates a PEFT adapter from the model under it, and names its tensors as `PeftModel.from_pretrained` wants."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._files import peft
from casckpt._files.catalog import NamedTensor
from casckpt._files.export.carried import ModelRecord
from casckpt._files.formats.json import parse_object
from casckpt._format.contents import Tree

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def the_adapter(names: Collection[str]) -> str | None:
    """Returns the name of the one adapter in these tensors, or None if they are named for a file already."""
    found = list(peft.adapters(names))
    if len(found) > 1:
        raise UsageError(f"the model has the adapters {', '.join(map(repr, found))}; pick one: --only '*.{found[0]}'")
    if not found and not any(_PREFIX in name or name == "prompt_embeddings" for name in names):
        raise NotFoundError("none of these tensors belongs to a PEFT adapter; name the model with --only")
    return found[0] if found else None


def adapter_entries(
    entries: Mapping[str, NamedTensor], adapter: str | None, config: dict[str, Any]
) -> dict[str, NamedTensor]:
    """Returns the adapter's tensors among those of a whole state, under their names in a file."""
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


def require_known(keys: Collection[str], adapter: str) -> None:
    """Raises if the adapter has a tensor whose name in a file is not known."""
    known = peft.adapters(keys).get(adapter, {})
    if unknown := next((key for key in keys if adapter in key.split(".")[1:] and key not in known), None):
        raise UsageError(
            f"casckpt does not know the kind of adapter that has {unknown!r}, or the adapter {adapter!r} has a layer's "
            "name; load the step into the PEFT model with load_into and call its save_pretrained, or export its "
            "tensors as they are, with --only 'model.*'"
        )


def active_adapter(record: ModelRecord) -> str:
    """Returns the name of the adapter that was in use. Raises unless there was just one."""
    if record.active not in record.adapters:
        raise UsageError(
            f"{record.path or 'the model'!r} was not saved with one adapter active and unmerged; pick one, with "
            f"--format peft --only '*.{next(iter(record.adapters))}', or take all with --only '{record.prefix}*'"
        )
    return record.active


def base_name(key: str, record: ModelRecord) -> str:
    """Returns what the model without adapters calls a tensor that the adapted one has at `key`."""
    return _WRAPPED.sub("", key.removeprefix(f"{record.base}.") if record.base else key)


def base_entries(entries: Mapping[str, NamedTensor], record: ModelRecord) -> dict[str, NamedTensor]:
    """Returns the tensors of the model under the adapters, by the names that it has without them."""
    # An adapter's tensors are told by its name, which a layer of the model may have too.
    for adapter in record.adapters.keys() - {record.active}:
        require_known(entries, adapter)
    return {
        base_name(key, record): entry
        for key, entry in entries.items()
        if key.startswith(record.base) and record.adapters.keys().isdisjoint(key.split(".")[1:])
    }


def parse_config(data: bytes | str) -> dict[str, Any]:
    try:
        return parse_object(data)
    except ValueError:
        raise UsageError(f"the step's {CONFIG} is not valid JSON; export as safetensors instead") from None


def saved_config(record: ModelRecord | None, adapter: str | None, run_config: Tree) -> dict[str, Any]:
    """Returns the adapter's config: the one that was saved with the model, or else one in the run's config."""
    if record and adapter in record.adapters:
        config = parse_config(record.adapters[adapter])
    elif found := _configs_in(run_config):
        config = parse_object(json.dumps(found[0], default=_as_json))
    else:
        raise UsageError(
            f"the step has no {CONFIG}, and an adapter's scale cannot be told from its tensors; "
            "save the PEFT model itself, not its state dict, or pass Run(config=lora_config)"
        )
    return config | {"inference_mode": True}


def config_beside_base(record: ModelRecord, adapter: str) -> dict[str, Any]:
    """Returns the config for loading the adapter onto the saved base model, which PEFT must not change again."""
    config = saved_config(record, adapter, None)
    if config.get("layer_replication"):
        raise UsageError("the adapter has replicated the base model's layers; export it alone, with --format peft")
    if config.get("init_lora_weights", True) in (True, False, "gaussian"):
        return config
    # PiSSA, LoftQ and their like start by taking the adapter out of the base model's weights. So it would be wrong on
    # the original, which AutoPeftModel fetches by its name.
    return config | {"init_lora_weights": True, "base_model_name_or_path": None}


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _configs_in(config: Tree) -> list[dict[Any, Any]]:
    if not isinstance(config, dict):
        return []
    return [config] if "peft_type" in config else [found for value in config.values() for found in _configs_in(value)]
