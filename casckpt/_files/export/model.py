"""Chooses what an export takes from a step: its tensors by file and name, and the files that go beside them."""

import json
import math
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from casckpt._base.errors import UsageError
from casckpt._files import naming, peft
from casckpt._files.catalog import NamedTensor, catalog
from casckpt._files.export import adapters, merging, modules, torch_file
from casckpt._files.export.carried import Carried, ModelRecord, file_of
from casckpt._files.export.names import choose, companions, is_mixed, path_parts, refuse_unread_files, weights_name
from casckpt._files.formats import dcp
from casckpt._files.formats.json import Fields, parse_object
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._files.stored import RandomFetcher, StoredFiles
from casckpt._files.trainers import TRAINER_STATE
from casckpt._format.contents import Contents, File, Tree
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, parse_float_dtype
from casckpt._format.selection import Patterns, Selection

FORMATS = ("safetensors", "peft", "torch")
_LARGEST_CONFIG = 16 << 20


class ExportSource(NamedTuple):
    """A step to export, with what messages call it and its weight in an average."""

    label: str
    contents: Contents
    reader: RandomFetcher
    weight: float = 1.0


class ExportOptions:
    """Holds what the user asked an export for, and checks it before any store is read."""

    def __init__(
        self, only: Patterns | None, dtype: object, format: str, shard_size: float = math.inf, merge_lora: bool = False
    ) -> None:
        self.selection = None if only is None else Selection(only)
        self.only = list(map(str, self.selection.patterns)) if self.selection else None
        self.included = self.selection.included if self.selection else []
        """The patterns that do not start with `!`."""
        self.dtype = None if dtype is None else parse_float_dtype(dtype)
        self.format = str(format).strip().lower()
        self.shard_size, self.merge_lora = shard_size, merge_lora
        if self.format not in FORMATS:
            raise UsageError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
        if merge_lora and self.format != "safetensors":
            raise UsageError(f"a merged model is written as safetensors; drop --format {self.format}, or --merge-lora")

    def dtype_of(self, entry: NamedTensor) -> str:
        """Returns the type in which a tensor is written to a safetensors file."""
        return self.dtype if self.dtype and entry.tensor.dtype in FLOATS else entry.tensor.dtype


@dataclass
class Model:
    """What an export writes, whatever its format."""

    fetcher: StoredFiles
    stem: str = "model"
    """Of the file for `tensors`. Empty for a torch file that holds more than a model's weights."""
    tensors: dict[str, NamedTensor] = field(default_factory=dict)
    further: dict[str, dict[str, NamedTensor]] = field(default_factory=dict)
    """The tensors of other safetensors files, by file: an adapter's, or those of modules in folders of their own."""
    files: dict[str, File[Any]] = field(default_factory=dict)
    tree: Tree = None
    """For the torch format: the value that `tensors` lie in."""

    def add(self, files: list[File[Any]]) -> None:
        self.files |= {file.path: file for file in files}

    def every_tensor(self) -> Iterator[tuple[dict[str, NamedTensor], str, str]]:
        """Yields the dict that each tensor is in, its key there, and a name that no other has."""
        yield from ((self.tensors, name, name) for name in self.tensors)
        yield from ((tensors, name, f"{file}/{name}") for file, tensors in self.further.items() for name in tensors)

    def read_json(self, path: str, hook: Callable[[Fields], Fields] | None = None) -> Fields | None:
        """Returns one of its files, if that is a JSON object. `hook` may replace each object in it."""
        if path not in self.files or self.files[path].size > _LARGEST_CONFIG:
            return None
        try:
            return parse_object(b"".join(self.fetcher.stream(self.files[path].rest)), hook)
        except ValueError:
            return None

    def put_json(self, path: str, value: object) -> None:
        self.add([file_of(path, (json.dumps(value, indent=2) + "\n").encode())])


def choose_model(source: ExportSource, options: ExportOptions, *, is_one_file: bool = False) -> Model:
    """Chooses the tensors and files of an export. `is_one_file` says that the user named a torch file."""
    contents, only, selection = source.contents, options.included, options.selection or Selection("*")
    is_files, is_torch = holds_only_files(contents), options.format == "torch"
    # A step may hold a whole folder. The export is of its checkpoint, unless the user names another part.
    if is_files and not (only and naming.names_other_files(only, contents.files)):
        contents = replace(contents, files=modules.model_among(contents.files))
    paths = {file.path for file in contents.files}
    if is_files and not only and not is_torch and TRAINER_STATE in paths and any(map(naming.is_weight_file, paths)):
        only = ["model"]
    whole = contents
    files = [file for file in whole.files if not selection.leaves_out(file.path)]
    in_modules: list[File] = []
    if not is_torch or (only and not is_one_file):
        files, in_modules = modules.split_off_modules(files, only)
    contents = replace(whole, files=files)
    if not only and (is_files or not is_torch):
        refuse_unread_files(contents)
    fetcher = StoredFiles([], source.reader)
    if is_files and (is_torch or any(file.path.endswith(dcp.SUFFIX) for file in files)):
        state, fetcher = state_in_files(contents, source.reader)
        contents = replace(state, files=[file for file in files if naming.is_companion(file.path)])
    if selection.excluded:
        selection.check_excluded(whole, [name for entry in catalog(whole) for name in (entry.name, entry.path)])

    model = Model(fetcher)
    builder = _ModelBuilder(model, contents, only, selection)
    if is_torch:
        builder.take_tree(in_modules, is_one_file)
    else:
        builder.take_tensors(in_modules, options)
    # Transformers cannot build a model in an 8-bit type, so there the config stays.
    if options.dtype and ITEM_SIZES[options.dtype] > 1:
        _set_dtype(model, options.dtype)
    return model


def _set_dtype(model: Model, dtype: str) -> None:
    """Writes the type into each config and into those of its parts, since Transformers loads each in the type named."""

    def updated(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {key: dtype for key in ("dtype", "torch_dtype") if str(fields.get(key)) in FLOATS}

    for path in list(model.files):
        if posixpath.basename(path) == "config.json" and (config := model.read_json(path, updated)):
            model.put_json(path, config)


class _ModelBuilder:
    """Fills a `Model`. `only` has the patterns that take tensors, and `selection` those that leave some out too."""

    def __init__(self, model: Model, contents: Contents, only: list[str], selection: Selection) -> None:
        self.model, self._contents, self._selection = model, contents, selection
        self._carried = Carried(contents)
        self._only = [path for path in only if not self._carried.is_preprocessor(path)] or only

    def take_tree(self, in_modules: list[File], is_one_file: bool) -> None:
        """Takes the value for a torch file. One that is a state dict gets its config and tokenizer beside it."""
        model = self.model
        model.tree = torch_file.chosen(self._contents, self._only, self._selection.excluded)
        model.tensors = {entry.name: entry for entry in catalog(Contents(model.tree)) if not entry.tensor.is_column}
        if is_one_file or not torch_file.is_state_dict(model.tree):
            model.stem = ""
            return
        record = self._record_named()
        self._take_companions([], record if record and not record.adapters else None)
        model.add(in_modules)

    def take_tensors(self, in_modules: list[File], options: ExportOptions) -> None:
        """Takes the tensors for safetensors files, and the files that a loader wants beside them."""
        model, contents = self.model, self._carried.contents
        if catalog(contents) or not any(file.spans for file in in_modules):
            model.tensors = choose(contents, self._only, self._selection)
        entries = list(model.tensors.values())
        holder = next((record for record in self._carried.models if all(map(record.holds, entries))), None)
        record = self._record_named() if self._only else holder
        model.stem = weights_name(entries)
        self._take_companions(entries, None if options.format == "peft" else record)
        if options.format == "peft":
            self._take_adapter(next((each for each in self._carried.models if any(map(each.holds, entries))), None))
        elif record:
            self._take_model(record, options.merge_lora)
        elif options.merge_lora:
            raise UsageError(
                "there is no PEFT model here to merge. Name one that was saved whole through Run, as in --only model; "
                "a trainer's files hold only the adapter, which PeftModel.from_pretrained loads onto its base model"
            )
        has_config = "config.json" in model.files or any(record.files for record in self._carried.models)
        if not self._only and not record and options.format != "peft" and has_config and is_mixed(entries):
            raise UsageError(
                "the step has a config.json, and tensors besides the model's; for a folder that from_pretrained "
                "loads, name the model, as in --only model. For every tensor, pass --only '*'"
            )
        for file in in_modules:  # Safetensors are written anew, to be cast and averaged too.
            if file.spans and file.path.endswith(".safetensors"):
                model.further[file.path] = {entry.name: entry for entry in catalog(Contents(files=[file]))}
            else:
                model.add([file])

    def _record_named(self) -> ModelRecord | None:
        """Returns the record of the model at the one path in `only`, or without `only` at the top."""
        paths = [path_parts(path.strip("./")) for path in self._only or [""]]
        return next((record for record in self._carried.models if paths == [path_parts(record.path)]), None)

    def _take_companions(self, entries: list[NamedTensor], record: ModelRecord | None) -> None:
        """Takes the config and tokenizer files. An attached one wins, unless it could be another model's."""
        model, attached = self.model, companions(self._contents, entries)
        if record and record.problem and not any(file.path == "config.json" for file in attached):
            raise UsageError(
                f"the config of {record.path or 'the model'!r} could not be saved ({record.problem}); attach a "
                f"config.json with save(files=...), or take the tensors alone, with --only '{record.prefix}*'"
            )
        own = [file_of(name, text.encode()) for name, text in record.files.items()] if record else []
        # A diffusion model's tokenizers belong to its pipeline.
        if not (record and record.library == "diffusers"):
            model.add(self._carried.preprocessor_files(self._selection))
        model.add(own + attached if len(self._carried.models) < 2 else attached + own)
        model.stem = record.stem if record else model.stem

    def _take_adapter(self, record: ModelRecord | None) -> None:
        """Keeps only the adapter's tensors, under PEFT's names, and adds its config."""
        model = self.model
        adapter = adapters.the_adapter(model.tensors)
        for name in [adapter] if adapter else record.adapters if record else ():
            adapters.require_known(model.tensors, name)
        if adapters.CONFIG not in model.files:
            model.put_json(adapters.CONFIG, adapters.saved_config(record, adapter, self._contents.config))
        config = adapters.parse_config(b"".join(model.fetcher.stream(model.files[adapters.CONFIG].rest)))
        model.stem, model.tensors = "adapter_model", adapters.adapter_entries(model.tensors, adapter, config)
        # Beside a config.json, Transformers would take the folder for a whole model.
        model.files.pop("config.json", None)

    def _take_model(self, record: ModelRecord, merge_lora: bool) -> None:
        """Lays the tensors out as the model's library loads them. An adapter goes beside its base model, or into it."""
        model = self.model
        model.tensors = entries = {entry.name.removeprefix(record.prefix): entry for entry in model.tensors.values()}
        if merge_lora and not record.adapters:
            raise UsageError(f"{record.path or 'the model'!r} has no adapter to merge; drop --merge-lora")
        if merge_lora:
            model.tensors = merging.merged(entries, record, model.fetcher)
            model.files.pop(adapters.CONFIG, None)
            if _repeats(model.tensors, record) != _repeats(adapters.base_entries(entries, record), record):
                model.put_json("config.json", (model.read_json("config.json") or {}) | {"tie_word_embeddings": False})
                return
        elif record.adapters and record.library == "diffusers":
            raise UsageError("diffusers would load this model without its adapter; pass --merge-lora, or --format peft")
        elif record.adapters and record.library:
            adapters.require_known(entries, adapter := adapters.active_adapter(record))
            if adapter not in peft.adapters(entries):
                raise UsageError(f"the adapter {adapter!r} was left out, and the model cannot be laid out without it")
            model.put_json(adapters.CONFIG, config := adapters.config_beside_base(record, adapter))
            model.tensors = adapters.base_entries(entries, record)
            # PEFT reads DoRA's vectors with or without the suffix, and Transformers only with it.
            model.further[adapters.WEIGHTS] = {
                f"{name}.weight" if name.endswith("magnitude_vector") else name: entry
                for name, entry in adapters.adapter_entries(entries, adapter, config).items()
            }
        for name in _repeats(model.tensors, record):
            del model.tensors[name]


def _repeats(tensors: dict[str, NamedTensor], record: ModelRecord) -> set[str]:
    """Returns the names that the loader ties to another, and that were the same tensor when they were saved."""
    sources = {entry.tensor for name, entry in tensors.items() if name not in record.tied}
    return {name for name, entry in tensors.items() if name in record.tied and entry.tensor in sources}
