"""Other frameworks' configs, parsed as data, and the `Conventions` that they declare.

A value that only executing the config would give is `UNKNOWN`, and raises when it is read.
"""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rpn_cli.errors import RpnError
from rpn_cli.recipe import Recipe
from rpn_cli.recipe.groups import MAX_PROPOSALS
from rpn_cli.weights.frameworks.layout import NORM_EPSILON
from rpn_cli.weights.model import PIXEL_ORDER

UNKNOWN = object()
_MAX_BASE_DEPTH = 20  # limits inheritance, which may be cyclic
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}

ConfigTree = dict[str, Any]


class UnreadableConfigError(Exception):
    """The config cannot be read. The message is appended to the config's name."""


class UnsupportedModelError(Exception):
    """The config describes an unsupported network. The message names the setting."""


@dataclass(frozen=True)
class Config:
    tree: ConfigTree

    def get(self, path: str, default: Any = None) -> Any:
        """The value at a dotted path."""
        node: Any = self.tree
        for key in path.split("."):
            if node is not UNKNOWN:
                node = node.get(key) if isinstance(node, dict) else None
        if node is UNKNOWN or (not isinstance(node, dict) and UNKNOWN in _iterate_leaves(node)):
            raise UnreadableConfigError(f"computes {path} with code, which is never run")
        return default if node is None else node

    def require_values(self, expected: Mapping[str, Any]) -> None:
        """Raise unless each path in `expected` is absent or has its expected value."""
        for path, value in expected.items():
            if (declared := self.get(path, value)) != value:
                raise UnsupportedModelError(f"{path} is {declared}, and only {value} is supported")


def _iterate_leaves(value: Any, depth: int = 2) -> Iterator[Any]:
    for item in value if isinstance(value, list) and depth else ():
        yield from _iterate_leaves(item, depth - 1)
    yield value


def read_config_text(path: Path) -> str:
    if not path.is_file():
        raise RpnError(f"There is no config at {path}.")
    return path.read_text("utf-8-sig", "replace")


def parse_yacs_config(text: str, directory: Path) -> Config:
    """Parse a Detectron2 or maskrcnn-benchmark config. `_BASE_` is relative to `directory`."""
    config = Config(_resolve_bases(text, directory, _parse_yaml, "_BASE_", _MAX_BASE_DEPTH))
    if not isinstance(config.get("MODEL"), dict):
        raise UnreadableConfigError("has no section MODEL")
    return config


def parse_python_config(text: str, directory: Path) -> Config:
    """Parse an MMDetection config. `_base_` is relative to `directory`."""
    config = Config(_resolve_bases(text, directory, _parse_python, "_base_", _MAX_BASE_DEPTH))
    if not isinstance(config.get("model"), dict):
        raise UnreadableConfigError("does not define `model`")
    return config


def _resolve_bases(text: str, directory: Path, parse: Callable[[str], Any], base_key: str, depth: int) -> ConfigTree:
    try:
        tree = parse(text)
    except (SyntaxError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UnreadableConfigError(f"cannot be parsed ({' '.join(str(error).split())})") from error
    if not isinstance(tree, dict) or not depth:
        raise UnreadableConfigError("is not a config")
    bases = tree.pop(base_key, [])
    inherited: ConfigTree = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str) or not (path := directory / base).is_file():
            raise UnreadableConfigError(
                f"inherits from {base if isinstance(base, str) else 'a base'}, which is missing"
            )
        inherited |= _resolve_bases(read_config_text(path), path.parent, parse, base_key, depth - 1)
    return _merge_trees(inherited, tree)


def _merge_trees(base: Any, tree: Any) -> Any:
    if not isinstance(tree, dict) or tree.get("_delete_"):
        return tree
    if not isinstance(base, dict):
        return UNKNOWN if base is UNKNOWN else tree
    return base | {key: _merge_trees(base.get(key), value) for key, value in tree.items()}


class _YacsLoader(yaml.SafeLoader):
    def construct_text(self, node: Any) -> Any:
        """yacs writes a tuple as the text `(800,)`."""
        text = self.construct_scalar(node)
        with suppress(SyntaxError):
            return _evaluate_node(ast.parse(text, mode="eval").body, {}) if text.startswith(("(", "[")) else text
        return text

    def construct_tuple(self, node: Any) -> Any:
        return self.construct_sequence(node, deep=True)


_YacsLoader.add_constructor("tag:yaml.org,2002:str", _YacsLoader.construct_text)
_YacsLoader.add_constructor("tag:yaml.org,2002:python/tuple", _YacsLoader.construct_tuple)
_YacsLoader.add_multi_constructor("", lambda *_: UNKNOWN)


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _YacsLoader)


def _parse_python(text: str) -> ConfigTree:
    """Evaluate simple assignments. Every name in any other statement becomes `UNKNOWN`."""
    names: ConfigTree = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                names[name] = _evaluate_node(value, names)
            case _:
                names |= dict.fromkeys(_iterate_names(statement), UNKNOWN)
    return names


def _iterate_names(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(ast.Name("_base_"), name) | ast.Name(name) if name != "_base_":
                yield name


def _evaluate_node(node: ast.expr | None, names: ConfigTree) -> Any:
    """Evaluate a literal expression, with tuples as lists. Anything else is `UNKNOWN`."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names.get(name, UNKNOWN)
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate_node(item, names) for item in items]
        case ast.Call(ast.Name("dict"), [], keywords):
            return _evaluate_dict([(keyword.arg, keyword.value) for keyword in keywords], names)
        case ast.Dict(keys, values):
            return _evaluate_dict(
                [(key and _evaluate_node(key, names), value) for key, value in zip(keys, values)], names
            )
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _evaluate_node(operand, names), int | float):
            return -number
        case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
            operands = _evaluate_node(left, names), _evaluate_node(right, names)
            with suppress(ArithmeticError):
                if all(isinstance(operand, int | float) for operand in operands):
                    return _ARITHMETIC[type(operation)](*map(float, operands))
    return UNKNOWN


def _evaluate_dict(items: list[tuple[Any, ast.expr]], names: ConfigTree) -> Any:
    """Evaluate a dict literal. A key of None represents `**`."""
    result: ConfigTree = {}
    for key, node in items:
        value = _evaluate_node(node, names)
        if not (isinstance(value, dict) if key is None else isinstance(key, str | int)):
            return UNKNOWN
        result |= value if key is None else {key: value}
    return result


ANCHORS = {"anchor_sizes": (32, 64, 128, 256, 512), "anchor_ratios": (0.5, 1, 2)}  # every framework's default
SELECTION_SETTINGS = ("size", "long_side", "top_k_per_level", "nms_iou", "top_k")
# How fine-tuning labels and samples anchors, and what it optimizes.
TRAINING_SETTINGS = (
    "positive_iou", "negative_iou", "samples", "positive_fraction", "box_loss_beta", "ignore_border", "frozen_stages",
)  # fmt: skip


@dataclass(frozen=True)
class Conventions:
    """How a framework used a checkpoint's weights."""

    settings: Mapping[str, Any]  # recipe settings and `PIXEL_ORDER`; the user must provide those that are None
    depth: int | None = None
    epsilon: float = NORM_EPSILON
    frozen_norms: bool = False  # even if the file has no running statistics, which otherwise means GroupNorm
    sizes_first: bool = False  # a cell's anchors are in size-major order, like the native ones
    delta_scales: Sequence[float] = (1, 1, 1, 1)
    delta_shifts: Sequence[float] = (0, 0, 0, 0)
    source: Path | None = None  # the config's file
    training: Mapping[str, Any] = field(default_factory=dict)  # those of `TRAINING_SETTINGS` that are declared
    assumed: tuple[str, ...] = ()  # the settings that are not declared, and have default values


def get_pixel_settings(bgr: bool, mean: Sequence[float], std: Sequence[float]) -> dict[str, Any]:
    """`mean` and `std` are in the order that the network reads."""
    step = -1 if bgr else 1
    return {PIXEL_ORDER: "bgr" if bgr else "rgb", "pixel_mean": tuple(mean[::step]), "pixel_std": tuple(std[::step])}


def get_anchor_settings(
    architecture: Recipe, sizes: Sequence[Sequence[float]], ratios: Sequence[float]
) -> dict[str, Any]:
    """`sizes` has a list for each level of `architecture`, or one for all."""
    levels = len(architecture.strides)
    if len(sizes) not in (1, levels) or len(set(map(len, sizes))) != 1:
        raise UnsupportedModelError(f"its anchor sizes {sizes} are not equally many for each of {levels} levels")
    flat_sizes = [float(size) for level in sizes for size in level] * (levels // len(sizes))
    return {"anchor_sizes": tuple(flat_sizes), "anchor_ratios": tuple(ratios)}


def get_selection_settings(declared: Sequence[Any], defaults: Sequence[Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return `SELECTION_SETTINGS`, and the keys of those that are None in `declared` and come from `defaults`.

    Both arguments list the shorter side, the longer side, the boxes per level, the NMS threshold and the boxes per
    image. A shorter side of 0 disables resizing, which is unsupported. A count of -1 keeps all boxes.
    """
    values = (default if value is None else value for value, default in zip(declared, defaults, strict=True))
    shorter, longer, per_level, nms_iou, top_k = values
    sizes = {"size": shorter, "long_side": min(max(longer / shorter, 1), 100)} if shorter else {"size": None}
    per_level, top_k = (count if 0 < count < MAX_PROPOSALS else MAX_PROPOSALS for count in (per_level, top_k))
    assumed = tuple(key for key, value in zip(SELECTION_SETTINGS, declared) if value is None)
    return {**sizes, "top_k_per_level": per_level, "nms_iou": nms_iou, "top_k": top_k}, assumed


def read_training_settings(config: Config, paths: Mapping[str, str]) -> dict[str, Any]:
    """The declared values at `paths`, by key. Inference does not need them, so a computed one counts as undeclared."""
    settings = {}
    for key, path in paths.items():
        with suppress(UnreadableConfigError):
            if (value := config.get(path)) is not None:
                settings[key] = value
    if "ignore_border" in settings:  # declared as a margin in pixels, where -1 disables it
        settings["ignore_border"] = settings["ignore_border"] == 0
    return settings
