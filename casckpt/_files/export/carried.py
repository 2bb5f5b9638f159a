"""Finds the configs and tokenizers that a saved state carries, as `_state.frameworks.transformers` wrote them."""

from dataclasses import dataclass, replace
from typing import Any

from casckpt._base.errors import DamagedError, UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._format.contents import (
    AnyBlob,
    Contents,
    File,
    LiveBlob,
    Path,
    Ranks,
    Tensor,
    Tree,
    Typed,
    map_nodes,
    path_text,
)
from casckpt._format.frame import typed
from casckpt._format.selection import Selection


@dataclass(frozen=True)
class ModelRecord:
    """What a step says of a model of Transformers, diffusers or PEFT. docs/contributing/format.md has the fields."""

    path: str
    library: str
    files: dict[str, str]
    problem: str
    tied: frozenset[str]
    adapters: dict[str, str]
    active: str
    base: str
    lora: dict[str, tuple[float, bool]]

    @property
    def prefix(self) -> str:
        return _prefix(self.path)

    @property
    def stem(self) -> str:
        """What its library calls the file of its weights."""
        return "diffusion_pytorch_model" if self.library == "diffusers" else "model"

    def holds(self, entry: NamedTensor) -> bool:
        return not entry.file and entry.name.startswith(self.prefix)


def _prefix(path: str) -> str:
    return f"{path}." if path else ""


def _model_record(path: Path, fields: dict[Any, Any]) -> ModelRecord:
    def texts(key: str) -> dict[str, str]:
        return {typed(name, str): typed(text, str) for name, text in typed(fields.get(key, {}), dict).items()}

    named = {key: typed(fields.get(key) or "", str) for key in ("library", "problem", "active", "base")}
    layers = typed(fields.get("lora", {}), dict).items()
    lora = {typed(name, str): (typed(scale, float), bool(is_transposed)) for name, (scale, is_transposed) in layers}
    tied = frozenset(typed(fields.get("tied", []), list))
    return ModelRecord(path_text(path), files=texts("files"), adapters=texts("peft"), tied=tied, lora=lora, **named)


def file_of(path: str, data: bytes) -> File[AnyBlob]:
    """Returns a file that holds those bytes."""
    blob = LiveBlob(path, "uint8", len(data), lambda offset, size: data[offset : offset + size])
    return File(path, (blob,), mode=0o666)


def _preprocessor_file(name: object, value: Tree) -> File[AnyBlob]:
    if isinstance(value, Tensor):
        (piece,) = value.pieces
        return File(typed(name, str), (piece.blob,), mode=0o666)
    return file_of(typed(name, str), typed(value, bytes))


class Carried:
    """Holds a step's models and tokenizers. Its `contents` lack the latter, whose bytes are no tensors to export."""

    def __init__(self, contents: Contents) -> None:
        self.models: list[ModelRecord] = []
        self.preprocessors: dict[str, list[File[AnyBlob]]] = {}
        """The files of each tokenizer or processor, by its path."""
        try:
            self.contents = replace(contents, tree=map_nodes(contents.tree, self._visit))
        except (TypeError, ValueError) as error:
            raise DamagedError(f"the record of a model or tokenizer is malformed: {error}") from None

    def _visit(self, path: Path, node: Tree) -> Tree:
        if isinstance(node, Ranks):  # A model that differs between ranks is not one model.
            self.models = [record for record in self.models if not record.prefix.startswith(_prefix(path_text(path)))]
        if not isinstance(node, Typed) or not isinstance(fields := node.meta, dict):
            return node
        if node.kind == "object" and fields.get("preprocessor"):
            files = [_preprocessor_file(*item) for item in typed(node.value, dict).items()]
            self.preprocessors.setdefault(path_text(path), files)
            return None
        if node.kind == "module":
            if not fields.keys().isdisjoint(("files", "problem", "peft")):
                self.models.append(_model_record(path, fields))
            for key, inner in typed(fields.get("inner", {}), dict).items():
                self.models.append(_model_record((*path, key), typed(inner, dict)))
        return node

    def is_preprocessor(self, pattern: str) -> bool:
        return pattern.strip("./").replace("/", ".") in self.preprocessors

    def preprocessor_files(self, only: Selection) -> list[File[AnyBlob]]:
        """Returns the files of the tokenizers that `only` names, or else of all that it does not leave out."""
        paths = [path for path in self.preprocessors if not only.leaves_out(path)]
        paths = [path for path in paths if only.matches(path)] or paths
        found: dict[str, File[AnyBlob]] = {}
        for path in paths:
            for file in self.preprocessors[path]:
                if _identity(found.setdefault(file.path, file)) != _identity(file):
                    raise UsageError(
                        f"the step has {', '.join(map(repr, paths))}, which differ in {file.path}; "
                        f"name the model's own too, as in --only model --only {paths[0]}"
                    )
        return list(found.values())


def _identity(file: File[AnyBlob]) -> object:
    (blob,) = file.rest
    return blob.read(0, blob.size) if isinstance(blob, LiveBlob) else blob.stored
