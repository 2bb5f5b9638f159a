"""The adapter for Keras 3: layers and models with their optimizers, and optimizers, metrics and variables alone."""

import functools
import pathlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import keras

from casckpt._format.contents import Path, Tree, entries_of, items_of
from casckpt._state import hyperparameters
from casckpt._state.adapter import Adapter, Later, Mode, Stateful, Unsupported
from casckpt._state.hyperparameters import RECORD, Settings, plain_settings
from casckpt._state.restore.planner import Planner

Variables = dict[str, Any]

# Keras 2, which TensorFlow may have imported under the same name, has other classes.
_IS_KERAS_3 = hasattr(keras, "Variable")

# Where a layer lists what it holds. These are looked at last, for whatever no attribute has named.
_TRACKED = ("_layers", "_seed_generators", "_trainable_variables", "_non_trainable_variables")
# Their own loaders only assign variables, after merging LoRA's into the kernel, which training could not undo.
_PLAIN_LOADERS = ("keras.src.layers.layer", "keras.src.layers.core.", "keras.src.layers.convolutional.")


class _LayerParts:
    """What a layer holds, at any depth, by names that are the same each time the model is built.

    Keras's own names are not: the second `Dense` of a process is `dense_1`, in whichever model. As in Keras's files, a
    part is named after its attribute, and within a list after its class.
    """

    def __init__(self, root: Any) -> None:
        self.variables: Variables = {}
        self.optimizers: dict[str, Any] = {}
        self.with_own_loader: dict[str, Any] = {}
        """Layers that keep more than their variables, such as `Normalization` and `TorchModuleWrapper`."""
        self.with_assets: dict[str, Any] = {}
        """Layers that keep files, such as a vocabulary."""
        self._seen: set[int] = set()
        self._taken: Counter[str] = Counter()
        self._visit(root, "")

    def _visit(self, value: Any, name: str) -> None:
        """Notes a value under `name`, with a number added if that is taken, and searches what it holds."""
        kinds = (keras.Variable, keras.Layer, keras.Optimizer, keras.random.SeedGenerator, list, tuple, dict)
        if not isinstance(value, kinds) or id(value) in self._seen:
            return
        if isinstance(value, list | tuple | dict):
            return self._visit_container(value, name)
        self._seen.add(id(value))
        repeats = self._taken[name]
        self._taken[name] += 1
        name = f"{name}_{repeats}" if repeats else name
        if isinstance(value, keras.Variable):
            self.variables[name] = value
        elif isinstance(value, keras.Optimizer):
            self.optimizers[name] = value
        elif isinstance(value, keras.Layer):
            self._visit_layer(value, name)
        else:
            self._visit(value.state, name and f"{name}.state")

    def _visit_container(self, container: Any, name: str) -> None:
        self._seen.add(id(container))
        for key, item in _named_items(container):
            self._visit(item, _joined(name, key))
        self._seen.remove(id(container))

    def _visit_layer(self, layer: Any, name: str) -> None:
        if not type(layer).load_own_variables.__module__.startswith(_PLAIN_LOADERS):
            self.with_own_loader[_joined(name, "own")] = layer
        if hasattr(layer, "save_assets") and hasattr(layer, "load_assets"):
            self.with_assets[name] = layer
        if isinstance(layer, keras.Sequential | keras.Function):
            self._visit(layer.layers, name)
        # With the torch backend, sublayers are in `_modules`.
        attributes = vars(layer) | vars(layer).get("_modules", {})
        for key in sorted(attributes.keys() - {*_TRACKED, "_modules"}, key=lambda key: (key.startswith("_"), key)):
            self._visit(attributes[key], _joined(name, key.lstrip("_")))
        for key in _TRACKED:
            self._visit(attributes.get(key), name)


def _named_items(container: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(container, dict):
        return ((str(key), item) for key, item in container.items())
    return ((re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(item).__name__).lower(), item) for item in container)


def _joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def _value(variable: Any) -> Any:
    if getattr(variable, "_value", True) is None:
        raise Unsupported("during fit, only the model can get at its variables. Put the model first in the state")
    return variable.value if keras.backend.backend() in ("torch", "jax") else variable.numpy()


def _values(variables: Variables) -> dict[str, Any]:
    return {name: _value(variable) for name, variable in variables.items()}


def _numbered(owner: Any) -> Variables:
    return {str(number): variable for number, variable in enumerate(owner.variables)}


def _rate_variable(optimizer: Any) -> Any:
    """Returns the learning rate, or None under a schedule. Other options are not in the state."""
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


def _settings(optimizer: Any) -> Settings:
    rate = _rate_variable(optimizer)
    return {} if rate is None else plain_settings({"learning_rate": _value(rate)})


def _built(optimizer: Any) -> Settings:
    return hyperparameters.built_with.get(optimizer, [{}])[0]


def _note_built(value: object, is_rollback: bool) -> None:
    """Notes the rate of an optimizer, or those of a model's optimizers, as a resume begins."""
    if not isinstance(value, keras.Layer | keras.Optimizer):
        return
    for optimizer in _LayerParts(value).optimizers.values():
        # Its first variable counts its steps. If that cannot be read, the planner says so.
        with suppress(Unsupported):
            now, is_fresh = _settings(optimizer), int(_value(optimizer.variables[0])) == 0
            hyperparameters.note(optimizer, [now], [now if is_fresh else {}], is_rollback)


def _plan_optimizer_variables(
    optimizer: Any, planner: Planner, saved: Tree, saved_built: Tree, path: Path, advice: str
) -> Later:
    """Plans an optimizer's variables, and then the learning rate if the script changed it."""
    variables, entries = _numbered(optimizer), dict(entries_of(saved))
    number = next((name for name, each in variables.items() if each is _rate_variable(optimizer)), None)
    choice = hyperparameters.choose(
        planner.intent,
        now=_settings(optimizer),
        built=_built(optimizer),
        saved=plain_settings({"learning_rate": entries[number]} if number in entries else {}),
        saved_built=plain_settings(entries_of(saved_built)),
    )
    if problem := hyperparameters.refusal([choice]):
        planner.differ(path[:-1] or path, problem)
    restore_variables = _plan_variables(variables, planner, entries, path, advice)

    def restore() -> None:
        restore_variables()
        if choice.applied:
            _rate_variable(optimizer).assign(choice.applied["learning_rate"])
        hyperparameters.built_with[optimizer] = [choice.built]

    return restore


def _plan_variables(variables: Variables, planner: Planner, saved: Tree, path: Path, advice: str = "") -> Later:
    """Plans assigning the saved values to variables. `advice` is for when some of those are missing."""
    entries = entries_of(saved)
    if extra := [name for name in entries if name not in variables]:
        return planner.differ(
            path, f"lacks {len(extra)} of the saved variables, such as {extra[0]!r}. {advice}".strip()
        )
    own = _values(variables)
    make = planner.plan(own, entries, path, Mode.IN_PLACE)

    def restore() -> None:
        for name, value in make().items():
            if value is not own[name]:  # torch's are overwritten in place.
                variables[name].assign(value)

    return restore


def _trained_names(optimizer: Any, contents: _LayerParts) -> list[str | None]:
    names = {id(variable): name for name, variable in contents.variables.items()}
    return [names.get(id(variable)) for variable in optimizer._trainable_variables]


def _class_names(optimizer: Any) -> str:
    inner = getattr(optimizer, "inner_optimizer", None)
    return type(optimizer).__name__ + (f"({_class_names(inner)})" if inner else "")


def _saved_assets(layer: Any) -> dict[str, bytes]:
    """Returns the files that a layer writes, such as its vocabulary, by their names."""
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = sorted(file for file in pathlib.Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _load_assets(layer: Any, files: dict[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = pathlib.Path(folder).resolve()
        for name, content in files.items():
            file = (root / name).resolve()
            if root not in file.parents:
                raise Unsupported(f"the asset {name!r} lies outside its layer's folder")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        layer.load_assets(folder)


def _layer_state(layer: Any) -> dict[str, Any]:
    """Returns a layer's weights, its assets, and the state of each optimizer in it."""
    # During fit, the JAX backend keeps the values outside the model.
    if sync := getattr(layer, "state_sync", None) or getattr(layer, "jax_state_sync", None):
        sync()
    contents = _LayerParts(layer)
    weights = _values(contents.variables)
    for name, part in contents.with_own_loader.items():
        store: dict[str, Any] = {}
        part.save_own_variables(store)
        weights[name] = {key: _value(each) if isinstance(each, keras.Variable) else each for key, each in store.items()}
    state = {"weights": weights}
    if assets := {name: files for name, part in contents.with_assets.items() if (files := _saved_assets(part))}:
        state["assets"] = assets
    for name, optimizer in contents.optimizers.items():
        variables, names = _values(_numbered(optimizer)), _trained_names(optimizer, contents)
        state[name] = {"class": _class_names(optimizer), "trains": names, "variables": variables}
        state[name][RECORD] = _built(optimizer)
    return state


def _plan_layer(layer: Any, planner: Planner, saved: Tree, path: Path) -> Later:
    """Plans the restore of all that `_layer_state` saved."""
    contents, entries = _LayerParts(layer), entries_of(saved)
    if "weights" not in entries and planner.wants_all(path) and keras.backend.backend() == "torch":
        from casckpt._state.frameworks.torch.modules import plan_module

        return plan_module(layer, planner, saved, path)  # The checkpoint has a torch `state_dict()`.
    place = (*path, "weights")
    weights = dict(entries_of(entries.get("weights")))
    stores = {name: planner.build(weights.pop(name)) for name in contents.with_own_loader if name in weights}
    steps = [_plan_variables(contents.variables, planner, weights, place, "Build the model before resume")]
    assets = {name: planner.build(files) for name, files in entries_of(entries.get("assets")).items()}
    for name in assets.keys() - contents.with_assets.keys():
        planner.differ((*path, "assets", name), "is in the checkpoint, but the model has no such layer with assets")
    for name in entries.keys() - {"weights", "assets", *contents.optimizers}:
        planner.differ((*path, name), "is in the checkpoint, but not in the model. Compile it before resume")
    for name, optimizer in contents.optimizers.items():
        if name not in entries:
            planner.lacks((*path, name))
        elif not planner.wants_all((*path, name)):
            planner.differ((*path, name), "can only be restored whole. Name all of it in only=...")
        else:
            steps.append(_plan_optimizer(optimizer, layer, contents, planner, entries_of(entries[name]), (*path, name)))

    def restore() -> None:
        for name, make in stores.items():
            contents.with_own_loader[name].load_own_variables(make())
        for name, make in assets.items():
            _load_assets(contents.with_assets[name], make())
        for step in steps:
            step()

    return restore


def _plan_optimizer(
    optimizer: Any, model: Any, contents: _LayerParts, planner: Planner, saved: dict[str, Tree], path: Path
) -> Later:
    """Plans one of a model's optimizers, which has to train the same variables in the same order."""
    if saved["class"] != _class_names(optimizer):
        return planner.differ(path, f"is {_class_names(optimizer)}, but another kind was saved ({saved['class']!s})")
    names = list(items_of(saved["trains"]))
    trained = [contents.variables.get(str(name)) for name in names]
    if not optimizer.built and names and all(each is not None and each.trainable for each in trained):
        # Keras makes the moments at the first step. They are needed now, to be compared and to give their sharding.
        # An optimizer of the whole model has to list the variables in the model's order.
        everything = model.trainable_variables
        optimizer.build(everything if len(everything) == len(trained) else trained)
    if _trained_names(optimizer, contents) != names:
        return planner.differ(path, "trains other variables than in the checkpoint, or has them in another order")
    place = (*path, "variables")
    advice = "Give it the same options"
    return _plan_optimizer_variables(optimizer, planner, saved["variables"], saved.get(RECORD), place, advice)


def _stateful_variables(variables: Variables, advice: str) -> Stateful:
    plan = functools.partial(_plan_variables, variables, advice=advice)
    return Stateful("object", functools.partial(_values, variables), None, plan=plan)


def _stateful_optimizer(optimizer: Any) -> Stateful:
    def plan(planner: Planner, saved: Tree, path: Path) -> Later:
        advice = "Call optimizer.build(model.trainable_variables) before resume, or compile the model with it"
        return _plan_optimizer_variables(optimizer, planner, saved, hyperparameters.record_in(saved), path, advice)

    get = functools.partial(_values, _numbered(optimizer))
    return Stateful("module", get, None, {RECORD: _built(optimizer)}, plan)


def _stateful(value: Any) -> Stateful | None:
    if isinstance(value, keras.Layer):
        get, plan = functools.partial(_layer_state, value), functools.partial(_plan_layer, value)
        return Stateful("module", get, None, plan=plan, packs=False)
    if isinstance(value, keras.Optimizer):
        return _stateful_optimizer(value)
    if isinstance(value, keras.Metric):
        return _stateful_variables(_numbered(value), "Update the metric once before resume")
    if isinstance(value, keras.random.SeedGenerator):
        return _stateful_variables({"state": value.state}, "")
    if isinstance(value, keras.Variable):
        return _stateful_variables({"value": value}, "")
    return None


ADAPTER = Adapter(stateful=_stateful, note_built=_note_built) if _IS_KERAS_3 else Adapter()
