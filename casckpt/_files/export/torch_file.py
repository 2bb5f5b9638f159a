"""Chooses which part of a checkpoint goes into a `torch.save` file."""

from dataclasses import replace

from casckpt._files.export.names import path_parts
from casckpt._format.contents import Contents, Path, Tensor, Tree, bare, map_tensors
from casckpt._format.dtypes import FLOATS
from casckpt._format.selection import Selection

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def chosen(contents: Contents, only: list[str], excluded: list[str]) -> Tree:
    """Returns the tree to export: for one plain path the value there, and otherwise all that matches, in its place."""
    if excluded:
        contents = replace(contents, tree=Selection([f"!{pattern}" for pattern in excluded]).prune(contents.tree))
    top = bare(contents.tree)
    if not only:
        # This is how `CasckptIO` wraps Lightning's checkpoint.
        return top["checkpoint"] if isinstance(top, dict) and top.keys() == {"checkpoint", "index"} else contents.tree
    tree = inner = Selection(only).subset(replace(contents, files=[])).tree
    for part in path_parts(only[0].strip().strip("./")) if len(only) == 1 else ():
        entries = bare(inner)
        if not isinstance(entries, dict) or list(map(str, entries)) != [part]:
            return tree
        (inner,) = entries.values()
    return inner


def is_state_dict(tree: Tree) -> bool:
    return isinstance(entries := bare(tree), dict) and all(type(value) is Tensor for value in entries.values())


def dtype_of(tensor: Tensor, dtype: str | None) -> str:
    """Returns the type that a tensor is written in. Single numbers stay exact."""
    is_cast = tensor.dtype in FLOATS and tensor.kind in ("torch", "jax") and tensor.shape
    return dtype if dtype and is_cast else tensor.dtype


def for_torch(tree: Tree, dtype: str | None) -> Tree:
    """Turns JAX's arrays into torch's, and has floats cast as they are read."""
    done: dict[Tensor, Tensor] = {}

    def change(path: Path, tensor: Tensor) -> Tensor:
        changed = replace(tensor, kind="torch", meta={}) if tensor.kind == "jax" else tensor
        return done.setdefault(tensor, replace(changed, dtype=dtype_of(tensor, dtype)))

    return map_tensors(tree, change)
