"""Records what a model of Transformers, diffusers or PEFT needs besides its tensors, and saves tokenizers.

An export reads all this back (`_files/export/carried.py`), and a resume none of it. No library is imported here.
"""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from casckpt._base.tokens import redact
from casckpt._format.contents import Tree
from casckpt._state.adapter import Adapter, Stateful

_MODELS = {"transformers.PreTrainedModel", "diffusers.ModelMixin"}
_PREPROCESSORS = {
    f"transformers.{name}"
    for name in ("PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin")
}
_LORA_LAYERS = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
"""Without truncation and padding, which each call of a tokenizer sets anew."""
_MOST_SETTINGS = 2000
_NOT_IN_KEYS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")

_last_files: "WeakKeyDictionary[object, tuple[object, dict[str, bytes]]]" = WeakKeyDictionary()
"""For each tokenizer or processor, its settings and files as last saved. Writing them takes up to a second."""


@functools.lru_cache(1024)
def _bases(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def _is_a(value: object, names: set[str]) -> bool:
    """Whether the value's class or a base has one of these names, each given as `package.Class`."""
    kind: type = type(value)
    return not names.isdisjoint(_bases(kind))


def records(module: Any, unwrap: Callable[[str], str]) -> Tree:
    """Returns a torch module's `meta`: its own record, or under "inner" those of the models inside it."""

    def key(*names: str) -> str:
        return ".".join(part for part in unwrap(".".join(filter(None, names))).split(".") if part not in _NOT_IN_KEYS)

    def record(name: str, model: Any) -> dict[str, Any]:
        def relative(inner: str) -> str:
            return key(name, inner).removeprefix(key(name)).lstrip(".")

        fields: dict[str, Any] = {}
        try:
            base = model.get_base_model() if _is_a(model, {"peft.PeftModel"}) else model
            fields = _adapters(model, base, relative)
            return fields | _configs(base)
        except Exception as error:  # That must not cost the step. An export reports it.
            return fields | {"problem": redact(f"{type(error).__name__}: {error}")}

    found = {key(name): fields for name, model in _models_in(module, "") if (fields := record(name, model))}
    return found.get("") or ({"inner": found} if found else None)


def _models_in(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    if _is_a(module, {*_MODELS, "peft.PeftModel"}) or "peft_config" in vars(module):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _models_in(child, f"{name}.{child_name}" if name else child_name)


def _configs(model: Any) -> dict[str, Any]:
    """Returns the files that `save_pretrained` would write beside the weights, and the names that it leaves out."""
    if not _is_a(model, _MODELS):
        return {}
    name = type(model).__name__.removeprefix("FSDP")
    if _is_a(model, {"diffusers.ModelMixin"}):
        config = json.loads(model.to_json_string()) | {"_class_name": name}
        return {"library": "diffusers", "files": {"config.json": _json(config)}}
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [name]
    config["dtype" if "dtype" in vars(model.config) else "torch_dtype"] = str(model.dtype).removeprefix("torch.")
    files = {"config.json": _json(config)}
    if model.can_generate() and model.generation_config:
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)
        files["generation_config.json"] = _json(generation)
    tied = getattr(model, "all_tied_weights_keys", None) or model._tied_weights_keys or ()
    is_tying = getattr(model.config, "tie_word_embeddings", False)
    return {"library": "transformers", "files": files, "tied": sorted(tied) if is_tying else []}


def _json(fields: dict[str, Any]) -> str:
    def plain(value: object) -> object:
        return sorted(value) if isinstance(value, set) else str(value)

    return redact(json.dumps(fields, indent=2, default=plain)) + "\n"


def _adapters(model: Any, base: Any, relative: Callable[[str], str]) -> dict[str, Any]:
    """Returns the adapters' configs, where the base model lies, which adapter is in use, and how it merges."""
    if not isinstance(configs := getattr(model, "peft_config", None), dict) or not configs:
        return {}
    modules = dict(model.named_modules())
    layers = {name: layer for name, layer in modules.items() if _is_a(layer, {"peft.BaseTunerLayer"})}
    if not layers and base is model:  # Some versions of PEFT leave their configs on a model that they have unloaded.
        return {}
    active = sorted({name for layer in layers.values() for name in layer.active_adapters})
    active = active or [name for name in model.active_adapters if configs[name].is_prompt_learning]
    # Weights into which an adapter has been merged would get it a second time.
    adapter = active[0] if len(active) == 1 and not any(layer.merged for layer in layers.values()) else None
    return {
        "peft": {name: _json(config.to_dict()) for name, config in configs.items()},
        "base": relative(next(name for name, module in modules.items() if module is base)),
        "active": adapter,
        "lora": {
            relative(name): (float(layer.scaling[adapter]), bool(getattr(layer, "fan_in_fan_out", False)))
            for name, layer in layers.items()
            if _is_plain_lora(layer, adapter)
        },
    }


def _is_plain_lora(layer: Any, adapter: str | None) -> bool:
    """Whether merging it adds the product of its factors to its weight, as LoRA does, or that and DoRA's scaling."""
    if type(layer).__module__ != "peft.tuners.lora.layer" or type(layer).__name__ not in _LORA_LAYERS:
        return False
    variant = getattr(layer, "lora_variant", {}).get(adapter)
    is_known = variant is None or type(variant).__name__ == "DoraLinearVariant"
    return is_known and adapter in layer.scaling and getattr(layer.get_base_layer(), "groups", 1) == 1


def _settings(value: Any) -> object:
    """Returns what changes whenever a tokenizer's files would. A vocabulary counts by identity and size."""
    if _is_a(value, _PREPROCESSORS):
        return repr([_settings(vars(value)), getattr(value, "added_tokens_decoder", None)])
    if _is_a(value, {"tokenizers.Tokenizer"}):
        return id(value), value.get_vocab_size(), [getattr(value, part) for part in _STAGES]
    if isinstance(value, dict | list) and len(value) > _MOST_SETTINGS:
        return id(value), len(value)
    return {key: _settings(field) for key, field in value.items()} if isinstance(value, dict) else value


def _files(value: Any) -> dict[str, bytes]:
    """Returns the files that `save_pretrained` writes for a tokenizer or processor, by their names."""
    if _last_files.get(value, [None])[0] != _settings(value):
        with tempfile.TemporaryDirectory(prefix="casckpt-") as folder:
            value.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        _last_files[value] = _settings(value), files
    return _last_files[value][1]


def _keep(*_: object) -> None:
    """Restores nothing, so that the script's own tokenizer stays as it is."""


def _stateful(value: object) -> Stateful | None:
    if not _is_a(value, _PREPROCESSORS):
        return None
    get = functools.partial(_files, value)
    return Stateful("object", get, _keep, {"preprocessor": True}, plan=lambda *_: _keep, packs=False)


ADAPTER = Adapter(stateful=_stateful)
