"""The structural rules of docs/architecture.md."""

import ast
import re
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "rpn_cli"
NUMPY_ONLY = [
    "evaluation",
    "formats",
    "data",
    "geometry",
    "recipe",
    "proposals",
    "outputs",
    "files",
    "progress",
    "errors",
    "version",
]
TOP_DOWN = ["cli", "api", "report", "training", "inference", "weights", "backends", "methods", "network", "runtime"]
TOP_DOWN += NUMPY_ONLY
DEVICE_WORDS = {"cuda", "cpu", "mps", "is_cuda", "is_cpu", "is_mps", "autocast", "amp", "pin_memory", "triton"}
DEVICE_WORDS |= {"channels_last", "bfloat16", "float16", "half", "compiler", "distributed", "backends"}


def parse_modules(*names):
    paths = [path for package in names for path in (*(PACKAGE / package).rglob("*.py"), *PACKAGE.glob(f"{package}.py"))]
    assert paths
    return {path.relative_to(ROOT).as_posix(): list(ast.walk(ast.parse(path.read_text("utf-8")))) for path in paths}


def iterate_imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def build_import_graph():
    """Map each module to the modules that it imports, also lazily or only for type checking."""
    imports = {
        path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): list(iterate_imports(nodes))
        for path, nodes in parse_modules("").items()
    }
    return {
        module: {name if name in imports else name.rpartition(".")[0] for name in names} & imports.keys()
        for module, names in imports.items()
    }


def test_there_is_no_import_cycle():
    graph = build_import_graph()
    assert "rpn_cli.recipe.timm_models" in set().union(*(graph[name] for name in graph if "recipe" in name))  # lazy
    TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


def test_only_the_cli_imports_the_top_level_package():
    importers = [module for module, imported in build_import_graph().items() if "rpn_cli" in imported]
    assert [module for module in importers if not module.startswith("rpn_cli.cli")] == []


def test_no_class_name_is_defined_twice():
    paths_by_name = defaultdict(list)
    for path, nodes in parse_modules("").items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                paths_by_name[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


def test_every_package_has_a_layer_and_is_installed():
    names = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert names == {*TOP_DOWN, "__init__", "__main__"}
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("__init__.py")}
    assert packages <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])


@pytest.mark.parametrize("package", TOP_DOWN)
def test_imports_point_down(package):
    banned = [f"rpn_cli.{above}" for above in TOP_DOWN[: TOP_DOWN.index(package)]]
    banned += ["click"] * (package != "cli") + ["torch", "torchvision"] * (package in NUMPY_ONLY)
    banned += ["rpn_cli.runtime"] * (package in ("network", "methods"))
    for path, nodes in parse_modules(package).items():
        for name in iterate_imports(nodes):
            if (path, name) == ("rpn_cli/recipe/timm_models.py", "torch"):  # imported lazily, and timm imports torch
                continue
            assert not any(f"{name}.".startswith(f"{prefix}.") for prefix in banned), f"{path} imports {name}"


def test_the_network_and_the_methods_hold_no_device_code():
    """They may only create a tensor on another's device, with `device=other.device`."""
    for path, nodes in parse_modules("network", "methods").items():
        device_arguments = {node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "device"}
        for node in nodes:
            name = getattr(node, "attr", None) or (node.value if isinstance(node, ast.Constant) else None)
            assert name not in DEVICE_WORDS and (name != "device" or node in device_arguments), f"{path}:{node.lineno}"


def test_no_message_below_the_cli_names_a_flag():
    from rpn_cli.cli.main import main

    flags = {flag for command in main.commands.values() for option in command.params for flag in option.opts}
    for path, nodes in parse_modules(*TOP_DOWN[1:]).items():
        if path.endswith(("data_report.py", "model_card.py")):  # they write command lines for the reader to run
            continue
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                mentioned = set(re.findall(r"(?<=\s)--[a-z-]+|^--[a-z-]+(?=\s)", node.value))
                assert not mentioned & flags, f"{path}:{node.lineno}"
