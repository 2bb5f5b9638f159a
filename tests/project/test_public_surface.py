"""What is public is listed in data/public_surface.txt. A change there that breaks users goes in CHANGELOG.md."""

import ast
import dataclasses
import inspect
import itertools
from pathlib import Path

import click
import numpy as np
from click.testing import CliRunner

import casckpt
from casckpt._base import errors
from casckpt._cli import main
from tests.helpers.commands import report
from tests.helpers.runs import flip_a_bit

LISTING = Path(__file__).parents[1] / "data" / "public_surface.txt"


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([parameter for parameter in parameters if parameter.name != "self"]))


def names_and_signatures(folder):
    assert public(dir(casckpt)) == sorted(casckpt.__all__)
    with casckpt.Run(folder) as run:
        objects = [run, casckpt.Store(folder), casckpt.Keep(1), casckpt.Remote(folder), casckpt.PerRank(1)]
    objects.append(casckpt.Publish(folder))
    examples = {type(each): each for each in objects}
    for name in casckpt.__all__:
        kind = getattr(casckpt, name)
        if issubclass(kind, Exception):
            yield f"{name} is a {kind.__base__.__name__}"
            continue
        yield name + signature(kind)
        for member in public(dir(examples[kind])) + ["__enter__"] * hasattr(kind, "__enter__"):
            value = getattr(examples[kind], member)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def arguments_of(function, folder):
    nodes = (node for path in folder.glob("*.py") for node in ast.parse(path.read_text()).body)
    (found,) = (node.args for node in nodes if isinstance(node, ast.FunctionDef) and node.name == function)
    for node in ast.walk(found):
        node.annotation = None
    return ast.unparse(found)


def integrations():
    """Read from the source, since importing the frameworks takes long."""
    for path in sorted(Path(casckpt.__file__).parent.glob("integrations/[!_]*.py")):
        body = ast.parse(path.read_text()).body
        (exported,) = (node.value for node in body if ast.unparse(node).startswith("__all__ ="))
        classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
        for name in ast.literal_eval(exported):
            if name not in classes:
                yield f"integrations.{path.stem}.{name}({arguments_of(name, path.parent)})"
                continue
            owner, nodes = f"integrations.{path.stem}.{name}", list(ast.walk(classes[name]))
            for node in nodes:
                if isinstance(node, ast.arg):
                    node.annotation = None
            for method in (node for node in classes[name].body if isinstance(node, ast.FunctionDef)):
                arguments = ast.unparse(method.args).removeprefix("self").removeprefix(", ")
                if method.name == "__init__":
                    yield f"{owner}({arguments})"
                elif public([method.name]):
                    yield f"{owner}.{method.name}({arguments})"
            stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
            for attribute in public({node.attr for node in stored if ast.unparse(node.value) == "self"}):
                yield f"{owner}.{attribute}"


def commands_and_flags():
    for name, command in [("", main), *sorted(main.commands.items())]:
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        words = [each.name.upper() + "..." * (each.nargs < 0) + "?" * (not each.required) for each in arguments]
        prefix = f"casckpt {name}".strip()
        yield " ".join([prefix, *words])
        for option in (each for each in command.params if isinstance(each, click.Option)):
            value = "" if option.is_flag else " VALUE" + "..." * option.multiple
            default = f" = {option.default}" if value and isinstance(option.default, str | int) else ""
            yield f"{prefix} {'/'.join(option.opts)}{value}{default}{' (required)' * option.required}"


def exit_codes():
    kinds = ["CasckptError", "UsageError", "NotFoundError", "UnreachableError", "DamagedError", "NoSpaceError"]
    for error in [*(getattr(errors, kind)("") for kind in kinds), KeyboardInterrupt()]:

        def fail(error=error):
            raise error

        group = type(main)(commands=[click.Command("fail", callback=fail)])
        yield f"exit {CliRunner().invoke(group, ['fail']).exit_code}: {type(error).__name__}"


def shapes(value, path):
    """A line for each object in a result, with its attributes or keys."""
    if dataclasses.is_dataclass(value):
        value = {name: getattr(value, name) for name in public(dir(value))}
    if isinstance(value, list | tuple):
        for item in value:
            yield from shapes(item, f"{path}[]")
    elif isinstance(value, dict) and value:
        if "abandoned" in value and path != "Store.info()":
            yield f"{path}: as Store.info()" if sorted(value) == step_details() else f"{path}: {sorted(value)}"
            return
        yield f"{path}: {' '.join(sorted(value))}"
        for key, item in value.items():
            yield from shapes(item, f"{path}.{key}")


def step_details():
    return next(line for line in listed() if line.startswith("Store.info(): ")).split()[1:]


def results(folder, call):
    """Every operation, on a store that gives each list in its result an item."""
    source, store, other = folder / "w.npy", folder / "store", folder / "other"
    folder.mkdir()
    for step in (1, 2, 3):
        np.save(source, np.arange(100, dtype="f4") * step)
        yield call("save", store, source, step)
    yield call("estimate", None, source)
    yield call("runs", store)
    for name, *arguments in [
        *(["ls"], ["du"], ["show", 1], ["diff", 1, 2], ["tag", 3, "last"], ["restore", 1, folder / "restored"]),
        *(["export", 1, folder / "exported"], ["push", other], ["rm", 1], ["pull", other], ["gc", casckpt.Keep(1)]),
    ]:
        yield call(name, store, *arguments)
    for pack in store.glob("packs/*/*"):
        flip_a_bit(pack)
    yield call("verify", store)
    yield call("verify", store, other)


def through_python(name, store, *arguments):
    method = getattr(casckpt.Store(store) if store else casckpt.Store, name)
    result = method(repair_from=arguments[0]) if name == "verify" and arguments else method(*arguments)
    return shapes(result, f"Store.{name}()")


def through_json(name, store, *arguments):
    if name == "gc":
        arguments = ["--keep-last", 1]
    elif flag := arguments and {"save": "--step", "verify": "--repair-from"}.get(name):
        arguments = [*arguments[:-1], flag, arguments[-1]]
    code = 5 if name == "verify" and not arguments else 0
    return shapes(report(name, *[store] * bool(store), *arguments, code=code), f"casckpt {name} --json")


def surface(folder):
    python, json = results(folder / "python", through_python), results(folder / "json", through_json)
    lines = [*names_and_signatures(folder / "names"), *integrations(), *itertools.chain.from_iterable(python)]
    lines += shapes(casckpt.Store(folder / "python" / "store").info(), "Store.info()")
    return list(dict.fromkeys([*lines, *commands_and_flags(), *exit_codes(), *itertools.chain.from_iterable(json)]))


def listed():
    return LISTING.read_text().splitlines()


def test_the_public_surface_is_the_listed_one(tmp_path):
    assert sorted(surface(tmp_path)) == sorted(listed()), f"if the change is meant, make it in {LISTING.name}"
