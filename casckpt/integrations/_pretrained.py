"""Builds a Transformers model from a step, with no files in between."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.auto import CONFIG_MAPPING

from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._files.export import adapters
from casckpt._files.export.model import Model
from casckpt._files.values import values
from casckpt._format.casting import Array
from casckpt._format.contents import Fetcher
from casckpt._format.dtypes import parse_float_dtype
from casckpt._format.selection import Selection
from casckpt._state.frameworks.torch.tensors import DTYPES
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.exporting import Location, read_model
from casckpt._store.history.resolver import Ref, some
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.store import Store
from casckpt.integrations._weights import chunks_of, empty_like, filled

_SHARE_IN_FLIGHT = 20
"""The model's size over that of the bytes which are being fetched."""
_NAMES_CODE = re.compile(r"auto_map|_auto_class|\w*_implementation\w*")
"""Fields of a config that can name a module, or a kernel on the Hub."""
_PLAIN_ADAPTERS = re.compile(
    "LORA|ADALORA|IA3|VERA|OFT|BOFT|LOHA|LOKR|FOURIERFT|HRA|BONE|VBLORA|RANDLORA|C3A|MISS|SHIRA|TRAINABLE_TOKENS|"
    "PROMPT_TUNING|PREFIX_TUNING"
)
"""The kinds that PEFT builds from their config alone. Others load models or pickles that it names."""
_OPTIONS_OF_THE_LOADER = ("dtype", "torch_dtype", "quantization_config")


def from_pretrained(store: Store | Location, ref: Ref = "latest", **options: Any) -> Any:
    """Builds the model of a step, as Transformers' `from_pretrained` would from its export.

    `only` and `run` are as for `Store.export`. Other options, such as `dtype` and `device_map`, are Transformers'.
    A model that was saved with a PEFT adapter comes as a `PeftModel`. Only Transformers' own classes are built.
    """
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise UsageError("from_pretrained needs transformers 5; upgrade it, or export the step and load that folder")
    only, run = options.pop("only", None), options.pop("run", None)
    selection = None if only is None else Selection(only)
    if options.get("dtype") not in (None, "auto"):
        options["dtype"] = DTYPES[parse_float_dtype(options["dtype"])]
    build = partial(_build, options=options, may_lack=bool(selection and selection.excluded))
    with ExitStack() as stack:
        opened = store if isinstance(store, Store) else stack.enter_context(Store(store))
        return read_model(opened._repo, opened._cache, ref, run, selection, build)


def _build(step: Checkpoint, found: Model, reader: ChunkReader, options: dict[str, Any], may_lack: bool) -> Any:
    if not (fields := found.read_json("config.json", _without_code)):
        raise UsageError(
            f"step {step.step} has no config for these tensors; save the model itself, not its state dict, and name it "
            "with only=..., or build the model and use load_into"
        )
    kind = _model_class(fields)
    # Transformers looks for a config's fields among the options only if it reads the config itself.
    own = {key: value for key, value in options.items() if key in _OPTIONS_OF_THE_LOADER}
    others = {key: value for key, value in options.items() if key not in own}
    config, others = kind.config_class.from_dict(fields, return_unused_kwargs=True, **others)
    config.dtype = config.dtype or DTYPES[next(iter(found.tensors.values())).tensor.dtype]
    given = {"config": config, "output_loading_info": True}
    if generation := found.read_json("generation_config.json"):
        given["generation_config"] = transformers.GenerationConfig.from_dict(generation)
    reader.limit_memory(sum(entry.nbytes for entry in found.tensors.values()) // _SHARE_IN_FLIGHT)
    stream = _TensorStream(found.tensors, found.fetcher)
    try:
        lazy = {name: _PendingTensor(name, entry, stream) for name, entry in found.tensors.items()}
        model, problems = kind.from_pretrained(
            None, state_dict=lazy, **(given | own | others | {"output_loading_info": True})
        )
    finally:
        stream.close()
    if problems["missing_keys"] and not may_lack:
        raise UsageError(
            f"step {step.step} lacks {some(sorted(problems['missing_keys']))}, which a {kind.__name__} would start at "
            "random; build the model as it was saved, and use load_into"
        )
    model = _with_adapter(model, found) if adapters.WEIGHTS in found.further else model
    return (model, problems) if options.get("output_loading_info") else model


def _without_code(fields: dict[str, Any]) -> Any:
    """Returns an object of a config's JSON without the fields that could name code."""
    if fields.keys() == {"__float__"}:  # As Transformers writes inf and NaN.
        return float(fields["__float__"])
    return {key: value for key, value in fields.items() if not _NAMES_CODE.fullmatch(key)}


def _model_class(config: dict[str, Any]) -> Any:
    """Returns the class among Transformers' own that the config names."""
    match config:
        case {"architectures": [str(name), *_], "model_type": str(family)} if family in CONFIG_MAPPING:
            kind = getattr(transformers, name, None) if name[:1].isupper() else None
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                return kind
    named = config.get("architectures") or config.get("model_type") or "model"
    raise UsageError(
        f"the step's {named!r:.200} is not one of Transformers' own models, and no code is run that a store names; "
        "build the model and use load_into, or export the step for its class's from_pretrained"
    )


def _with_adapter(base: Any, found: Model) -> Any:
    """Wraps the model in the step's PEFT adapter."""
    import peft

    fields, entries = found.read_json(adapters.CONFIG) or {}, found.further[adapters.WEIGHTS]
    if fields.get("megatron_config") or not _PLAIN_ADAPTERS.fullmatch(str(fields.get("peft_type"))):
        raise UsageError(
            "PEFT could import or load what the step's adapter names, and no code is run that a store names; "
            "build the model, and use load_into"
        )
    model = peft.get_peft_model(base, peft.PeftConfig.from_peft_type(**fields))
    read = zip(entries.items(), values([*entries.values()], found.fetcher), strict=True)
    tensors = {name: filled(empty_like(entry), name, arrays) for (name, entry), arrays in read}
    peft.set_peft_model_state_dict(model, tensors)
    return model.eval()


class _TensorStream:
    """Reads the tensors in one pass, in about the order in which Transformers' threads ask for them."""

    def __init__(self, entries: dict[str, NamedTensor], fetcher: Fetcher) -> None:
        def by_numbers(name: str) -> list[str]:
            return [part.zfill(20) if part.isdigit() else part for part in name.split(".")]

        self._entries = entries
        self._lock = threading.Lock()
        names = sorted(entries, key=by_numbers)
        self._coming: Iterator[tuple[str, Iterator[Array]]] = zip(
            names, values([entries[name] for name in names], fetcher), strict=True
        )
        self._dtypes: dict[str, torch.dtype | None] = {}
        self._passed: dict[str, torch.Tensor] = {}
        self._failure: BaseException | None = None

    def take(self, name: str, dtype: torch.dtype | None) -> torch.Tensor:
        """Returns a tensor in that type. The ones before it in the stream are kept until they are taken."""
        self._dtypes[name] = dtype  # Before the lock: another thread may come to it first.
        with self._lock:
            try:
                while name not in self._passed and not self._failure:
                    other, arrays = next(self._coming)
                    self._passed[other] = filled(
                        empty_like(self._entries[other], self._dtypes.get(other)), other, arrays
                    )
            except BaseException as error:
                self._failure = error
            if self._failure:  # The stream has stopped within a tensor.
                raise self._failure
            tensor = self._passed.pop(name)
        if dtype in (None, tensor.dtype):
            return tensor
        return filled(empty_like(self._entries[name], dtype), name, chunks_of(tensor))

    def close(self) -> None:
        """Raises the first failure, which Transformers may have taken for one of a conversion."""
        with self._lock:
            self._coming, self._passed = iter(()), {}
            failure, self._failure = self._failure, UsageError("the model has been built")
        if failure:
            raise failure


class _PendingTensor:
    """Stands for a tensor as a safetensors slice does, and is read straight into the type that is asked for."""

    def __init__(self, name: str, entry: NamedTensor, stream: _TensorStream) -> None:
        self._name, self._stream = name, stream
        self.shape, self.dtype = torch.Size(entry.shape), DTYPES[entry.tensor.dtype]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self.to()[index]

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        is_cast = dtype is not None and dtype.is_floating_point and self.dtype.is_floating_point
        return self._stream.take(self._name, dtype if is_cast else None).to(device=device, dtype=dtype)
