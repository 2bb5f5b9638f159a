"""Which tensors are known to be an optimizer's moments: fading averages of the gradients, or of their squares.

Optimizers also hold copies of weights, sums that never fade, and preconditioners, none of which bears rounding.
So a tensor counts only if the tables below name it. They go by what a manifest holds, not by live objects.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from casckpt._format.contents import Contents, Ranks, Tensor, Tree, Typed, leaves, path_text

MOMENT = "moment"
"""True in the `meta` of a moment that is stored apart from the names that tell it is one, as in a file."""

# For each key in a parameter's state, the options of which the optimizer must have one. A key alone proves too
# little: AccSGD, which has no `momentum` option, keeps weights in its `momentum_buffer`.
_TORCH = {
    **dict.fromkeys(("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_var", "exp_inf"), ("betas", "beta1", "beta2")),
    **dict.fromkeys(("square_avg", "acc_delta"), ("alpha", "rho")),
    "momentum_buffer": ("momentum",),
}
# Centered RMSprop takes the root of `square_avg - grad_avg**2`, which rounding could make negative.
_CENTERED = "grad_avg"

# The fields of each of optax's states. Its centered RMSprop, `ScaleByRStdDevState`, is left out for the same reason.
_OPTAX = {
    **dict.fromkeys(("ScaleByAdamState", "ScaleByBeliefState", "ScaleByNovogradState"), ("mu", "nu")),
    **dict.fromkeys(("ScaleByLionState", "MuonState"), ("mu",)),
    **dict.fromkeys(("ScaleByRmsState", "ScaleByRmsWithCountState"), ("nu",)),
    **dict.fromkeys(("ProdigyState", "DAdaptAdamWState"), ("exp_avg", "exp_avg_sq")),
    "ScaleByAmsgradState": ("mu", "nu", "nu_max"),
    "ScaleByAdaDeltaState": ("e_g", "e_x"),
    "ScaleByAdemamixState": ("m1", "nu"),
    "TraceState": ("trace",),
}

_GROUPS, _STATE = (re.compile(rf"(?<![^.]){key}\.") for key in ("param_groups", "state"))
_CONTAINERS = (dict, list, tuple, Typed, Ranks)


def torch_moments(names: Collection[str]) -> set[str]:
    """Returns the moments among the dotted names of all the values in and around optimizers' `state_dict()`s.

    `X.state.PARAMETER.exp_avg` is one if there is also an `X.param_groups.GROUP.betas`.
    """
    options: defaultdict[str, set[str]] = defaultdict(set)
    for name in names:
        if "param_groups." in name and (groups := _GROUPS.search(name)):
            # The last two keys, as in `0.momentum` or `betas.1`.
            options[name[: groups.start()]].update(name.rsplit(".", 2)[-2:])

    def is_moment(name: str) -> bool:
        needed = _TORCH.get(name.rpartition(".")[2])
        return needed is not None and any(
            not options.get(name[: state.start()], set()).isdisjoint(needed) for state in _STATE.finditer(name)
        )

    centered = {name.removesuffix(_CENTERED) + "square_avg" for name in names if name.endswith(_CENTERED)}
    return set(filter(is_moment, names)) - centered


def find_moments(contents: Contents) -> list[Tensor]:
    """Finds the moments in the state and in the files. One that is tied to anything else is left out."""
    named = [(path_text(path), leaf) for path, leaf in leaves(contents.tree)]
    in_torch = torch_moments([name for name, _ in named])
    in_optax = set(_optax_fields(contents.tree))
    verdicts: dict[Tensor, bool] = {}
    for name, leaf in named:
        if type(leaf) is Tensor:
            verdicts[leaf] = verdicts.get(leaf, True) and (name in in_torch or _lies_in(name, in_optax))
    return [tensor for tensor in contents.tensors() if verdicts.get(tensor) or tensor.meta.get(MOMENT) is True]


def has_unstepped_optimizer(tree: Tree) -> bool:
    """Whether the tree has a torch optimizer that has not taken the first step, in which it makes its moments."""
    return any(type(node) is dict and "param_groups" in node and node.get("state") == {} for _, node in _nodes(tree))


def _lies_in(name: str, fields: set[str]) -> bool:
    """Whether the dotted name is one of `fields`, or lies below one."""
    while fields and name and name not in fields:
        name = name.rpartition(".")[0]
    return name in fields


def _optax_fields(tree: Tree) -> Iterator[str]:
    """Yields the dotted names of the pytrees of moments. An nnx optimizer lists the classes that its state has lost."""
    for prefix, node in _nodes(tree):
        if isinstance(node, Typed) and isinstance(node.meta, dict):
            classes = {prefix: node.meta.get("class")}
            if isinstance(inner := node.meta.get("classes"), dict):
                classes |= {f"{prefix}{path}.": kind for path, kind in inner.items()}
            for start, kind in classes.items():
                if isinstance(kind, str) and kind.startswith("optax."):
                    yield from (start + field for field in _OPTAX.get(kind.rpartition(":")[2], ()))


def _nodes(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """Yields the tree and each container in it, with what the dotted names below that start with."""
    yield prefix, tree
    if isinstance(tree, (Typed, Ranks)):
        for child in [tree.value] if isinstance(tree, Typed) else tree.values:
            yield from _nodes(child, prefix)
    elif isinstance(tree, (dict, list, tuple)):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(child, _CONTAINERS):
                yield from _nodes(child, f"{prefix}{key}.")
