"""The configs and tokenizers that a saved state carries in its tree, as `_state.frameworks.transformers` wrote them."""

from dataclasses import dataclass, replace
from typing import Any

from casckpt._base.errors import DamagedError, UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._format.contents import (
    PACKED,
    AnyBlob,
    Contents,
    File,
    LiveBlob,
    Path,
    Ranks,
    Tensor,
    Tree,
    Typed,
    path_text,
)
from casckpt._format.frame import typed
from casckpt._format.selection import Selection

_TEXT_FIELDS = ("library", "problem", "active", "base")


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
        return f"{self.path}." if self.path else ""

    @property
    def stem(self) -> str:
        """What its library calls the file of its weights."""
        return "diffusion_pytorch_model" if self.library == "diffusers" else "model"

    def holds(self, entry: NamedTensor) -> bool:
        return not entry.file and entry.name.startswith(self.prefix)


def _model_record(path: Path, fields: dict[Any, Any]) -> ModelRecord:
    def texts(key: str) -> dict[str, str]:
        return {typed(name, str): typed(text, str) for name, text in typed(fields.get(key, {}), dict).items()}

    library, problem, active, base = (typed(fields.get(key) or "", str) for key in _TEXT_FIELDS)
    layers = typed(fields.get("lora", {}), dict).items()
    lora = {typed(name, str): (typed(scale, float), bool(is_transposed)) for name, (scale, is_transposed) in layers}
    tied = frozenset(typed(fields.get("tied", []), list))
    return ModelRecord(path_text(path), library, texts("files"), problem, tied, texts("peft"), active, base, lora)


def file_of(path: str, data: bytes) -> File[AnyBlob]:
    blob = LiveBlob(path, "uint8", len(data), lambda offset, size: data[offset : offset + size])
    return File(path, (blob,), mode=0o666)


def _preprocessor_file(name: object, value: Tree) -> File[AnyBlob]:
    if isinstance(value, Tensor):
        (piece,) = value.pieces
        return File(typed(name, str), (piece.blob,), mode=0o666)
    return file_of(typed(name, str), typed(value, bytes))


class Carried:
    """A step's models and tokenizers. Its `contents` lack the tokenizers, whose bytes are no tensors to export."""

    def __init__(self, contents: Contents) -> None:
        self.models: list[ModelRecord] = []
        self.preprocessors: dict[str, list[File[AnyBlob]]] = {}
        """Those of each tokenizer or processor, by its path."""
        try:
            self.contents = replace(contents, tree=self._visit(contents.tree, (), is_per_rank=False))
        except (TypeError, ValueError) as error:
            raise DamagedError(f"the record of a model or tokenizer is malformed: {error}") from None

    def _visit(self, tree: Tree, path: Path, is_per_rank: bool) -> Tree:
        if isinstance(tree, dict):
            return {key: self._visit(child, (*path, key), is_per_rank) for key, child in tree.items()}
        if isinstance(tree, list | tuple):
            return type(tree)(self._visit(child, (*path, key), is_per_rank) for key, child in enumerate(tree))
        if isinstance(tree, Ranks):
            return Ranks([self._visit(value, path, is_per_rank=True) for value in tree.values])
        if not isinstance(tree, Typed) or tree.kind == PACKED:
            return tree
        fields = tree.meta if isinstance(tree.meta, dict) else {}
        if tree.kind == "object" and fields.get("preprocessor"):
            files = [_preprocessor_file(*item) for item in typed(tree.value, dict).items()]
            self.preprocessors.setdefault(path_text(path), files)
            return None
        if tree.kind == "module" and not is_per_rank:
            if not fields.keys().isdisjoint(("files", "problem", "peft")):
                self.models.append(_model_record(path, fields))
            for key, inner in typed(fields.get("inner", {}), dict).items():
                self.models.append(_model_record((*path, key), typed(inner, dict)))
        return Typed(tree.kind, self._visit(tree.value, path, is_per_rank), tree.meta)

    def is_preprocessor(self, pattern: str) -> bool:
        return pattern.strip("./").replace("/", ".") in self.preprocessors

    def preprocessor_files(self, only: Selection) -> list[File[AnyBlob]]:
        """The files of the tokenizers and processors that `only` names, or else of all that it does not leave out."""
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
