"""Selecting categories by name."""

import difflib
import os
import unicodedata
from collections.abc import Collection, Sequence
from importlib import resources

import numpy as np

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.paths import normalize_name, read_text
from rpn_cli.errors import RpnError

BUILTIN_LISTS = ("voc", "non-voc", "coco-base", "coco-novel")
LVIS_GROUPS = {"lvis-rare": "r", "lvis-common": "c", "lvis-frequent": "f"}


def expand_category_specs(specs: str | Sequence[str], known: Collection[str] = ()) -> tuple[str, ...]:
    """Each of `specs` is a built-in list's name, a text file with a name on each line, or comma-separated names.

    A spec in `known` is one category name, even if it contains a comma.
    """
    names: list[str] = []
    for spec in map(str, [specs] if isinstance(specs, str | os.PathLike) else specs):
        is_name = _normalize_category(spec) in known and spec not in BUILTIN_LISTS
        spec_names = [_normalize_category(name) for name in ([spec] if is_name else _expand_spec(spec)) if name.strip()]
        if not spec_names:
            raise RpnError(f"{spec!r} names no category.")
        names += spec_names
    return tuple(dict.fromkeys(names))


def _expand_spec(spec: str) -> list[str]:
    if spec in BUILTIN_LISTS:
        return resources.files("rpn_cli.category_lists").joinpath(f"{spec}.txt").read_text("utf-8").splitlines()
    if not spec.endswith(".txt") and not os.path.isfile(spec):  # noqa: PTH113 (Path's raises on a long list of names)
        return spec.split(",")
    return read_text(spec).splitlines()


def get_category_indices(dataset: Dataset, specs: str | Sequence[str]) -> np.ndarray:
    """Ascending indices into the dataset's categories. Categories that share a name are all selected."""
    known = [_normalize_category(name) for name in dataset.category_names]
    selected = set()
    for name in expand_category_specs(specs, known):
        if name in known:
            selected.add(name)
        elif name in LVIS_GROUPS:
            selected |= _select_frequency_group(dataset, name, known)
        else:
            raise RpnError(f"{dataset.path} has no category {name!r}. {_suggest_name(name, known)}")
    return np.array([index for index, name in enumerate(known) if name in selected], np.int64)


def find_category_indices(dataset: Dataset, names: Collection[str]) -> np.ndarray:
    """The indices of the categories in `names`, ignoring letter case and names that `dataset` lacks."""
    selected = {normalize_name(name.strip()) for name in names}
    return np.flatnonzero([normalize_name(name.strip()) in selected for name in dataset.category_names])


def _select_frequency_group(dataset: Dataset, group: str, known: list[str]) -> set[str]:
    letter = LVIS_GROUPS[group]
    names = {name for name, frequency in zip(known, dataset.category_frequencies) if frequency == letter}
    if not names:
        raise RpnError(f'{group} takes the categories whose "frequency" is "{letter}", and {dataset.path} has none.')
    return names


def _normalize_category(name: str) -> str:
    """Unicode NFC, since macOS writes NFD."""
    return unicodedata.normalize("NFC", name.strip())


def _suggest_name(name: str, known: list[str]) -> str:
    spellings = {other.casefold(): other for other in (*BUILTIN_LISTS, *LVIS_GROUPS, *known) if other != name}
    if close := difflib.get_close_matches(name.casefold(), spellings, n=1):
        return f"Did you mean {spellings[close[0]]!r}?"
    return f"It has {', '.join(map(repr, known[:10]))}{' and more' if len(known) > 10 else ''}."
