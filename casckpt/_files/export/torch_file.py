"""Which part of a checkpoint goes into a `torch.save` file."""

from dataclasses import replace

from casckpt._files.export.names import path_parts
from casckpt._format.contents import Contents, Path, Tensor, Tree, bare, map_tensors
from casckpt._format.dtypes import FLOATS
from casckpt._format.selection import Selection

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def chosen(contents: Contents, only: list[str] | None) -> Tree:
    """The tree to export: for one plain path the value there, and otherwise all that matches, in its place."""
    top = bare(contents.tree)
    if only is None:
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


def for_torch(tree: Tree, dtype: str | None) -> Tree:
    """Turns JAX's arrays into torch's, and has floats cast as they are read. Single numbers stay exact."""
    done: dict[Tensor, Tensor] = {}

    def change(path: Path, tensor: Tensor) -> Tensor:
        changed = replace(tensor, kind="torch", meta={}) if tensor.kind == "jax" else tensor
        if dtype and tensor.dtype in FLOATS and changed.kind == "torch" and tensor.shape:
            changed = replace(changed, dtype=dtype)
        return done.setdefault(tensor, changed)

    return map_tensors(tree, change)
