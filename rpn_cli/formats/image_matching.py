"""Matching the entries of a proposal file to the images of a dataset, by id or by file name."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.layout import get_split_role
from rpn_cli.data.paths import get_basename, get_directory, normalize_name
from rpn_cli.errors import RpnError
from rpn_cli.formats.base import InvalidFileError, ProposalFile, RawProposals, undo_exif_transpose

Entries = Sequence[RawProposals]
Matches = dict[int, RawProposals]  # by image index


def match_images(dataset: Dataset, file: ProposalFile, matcher: str | None) -> Matches:
    """Match with one of `MATCHERS`, or by what the file declares. The matched boxes are in the labels' EXIF frame."""
    matches = (MATCHERS[matcher] if matcher else _match_as_declared)(dataset, file.entries)
    for index, entry in matches.items():
        if entry.orientation != 1:
            matches[index] = undo_exif_transpose(entry, file.convention.box_format, tuple(dataset.sizes[index]))
    return matches


def has_file_names(dataset: Dataset, entries: Entries) -> bool:
    return any(entry.file_name for entry in entries) and bool((dataset.file_names != "").all())


def validate_image_overlap(source: Path | str, dataset: Dataset, entries: Entries, matches: Matches) -> None:
    """Raise if the file shares no image with the dataset."""
    if matches or not entries or not len(dataset):
        return
    has_names, advice = has_file_names(dataset, entries), ""
    with suppress(InvalidFileError):
        if has_names and _match_by_ids(dataset, entries):
            advice = ' If the files were only renamed, give `proposal_ids="ids"`.'
        elif _match_by_stems(dataset, entries):
            advice = ' If the ids are the stems of these images\' file names, give `proposal_ids="stems"`.'
    example = str((dataset.file_names if has_names else dataset.image_ids)[0])
    raise RpnError(
        f"None of the {len(entries):,} images in {source} is in {dataset.path}: "
        f"the proposals name images like {entries[0].name!r}, and the annotations like {example!r}.{advice}"
    )


def _match_as_declared(dataset: Dataset, entries: Entries) -> Matches:
    """File names take precedence over ids, since unrelated datasets often share ids."""
    if has_file_names(dataset, entries):
        by_id = _match_by_ids_or_integer_stems(dataset, [entry for entry in entries if not entry.file_name])
        return dict(sorted((by_id | _match_by_names(dataset, [e for e in entries if e.file_name])).items()))
    if (matches := _match_by_ids_or_integer_stems(dataset, entries)) or all(
        entry.name.isdecimal() for entry in entries
    ):
        return matches
    return _match_by_names(dataset, entries)


def _match_by_ids(dataset: Dataset, entries: Entries) -> Matches:
    return _match_keys(dataset.image_ids.tolist(), entries, str)


def _match_by_ids_or_integer_stems(dataset: Dataset, entries: Entries) -> Matches:
    """Outside COCO an image's id is its stem, and Ultralytics writes the stem `0001` as the integer 1."""
    matches = _match_by_ids(dataset, entries)
    if dataset.label_format == "coco" or len(matches) == len(entries):
        return matches
    keys = list(map(_strip_zeros, dataset.image_ids.tolist()))
    key_counts = Counter(keys)
    by_key = {index: entry for index, entry in _match_keys(keys, entries, str).items() if key_counts[keys[index]] == 1}
    return dict(sorted((by_key | matches).items()))


def _match_by_positions(dataset: Dataset, entries: Entries) -> Matches:
    return _match_keys(map(str, range(len(dataset))), entries, str)


def _match_by_stems(dataset: Dataset, entries: Entries) -> Matches:
    """The id 139 matches the image `val/000139.jpg`."""
    stems = (_strip_zeros(get_file_stem(name)) for name in dataset.file_names.tolist())
    matches = _match_keys(stems, entries, _strip_zeros)
    if len({entry.image_id for entry in matches.values()}) < len(matches):
        raise InvalidFileError("its ids cannot be file stems, since several images have the same stem")
    return matches


def _match_by_names(dataset: Dataset, entries: Entries) -> Matches:
    """An id serves as a missing file name. File suffixes are ignored only if no name matches with its suffix."""
    image_names, entry_names = dataset.file_names.tolist(), [entry.name for entry in entries]
    if image_names == entry_names:
        return dict(enumerate(entries))
    # train/1.jpg never substitutes for val/1.jpg.
    image_roles = [_get_split_roles(directory) for directory in set(map(_get_directory, image_names))]
    if all(image_roles) and (other_roles := set(map(get_split_role, dataset.splits)).difference(*image_roles)):
        roles = {directory: _get_split_roles(directory) for directory in set(map(_get_directory, entry_names))}
        entries = [entry for entry in entries if other_roles.isdisjoint(roles[_get_directory(entry.name)][-1:])]
    image_keys = list(zip(image_names, dataset.image_ids.tolist()))
    entry_keys = [(entry.name, entry.image_id) for entry in entries]
    for is_exact in True, False:
        if pairs := _match_path_suffixes(_parse_names(image_keys, is_exact), _parse_names(entry_keys, is_exact)):
            break
    return {image.list_index: entries[entry.list_index] for image, entry in sorted(pairs)}


MATCHERS: dict[str, Callable[[Dataset, Entries], Matches]] = {
    "ids": _match_by_ids,
    "names": _match_by_names,
    "stems": _match_by_stems,
    "positions": _match_by_positions,
}


def get_file_stem(name: str) -> str:
    """Strip the directory and a file suffix, but not the `.25` of `frame-1.25`."""
    basename = get_basename(name.replace("\\", "/"))
    stem, suffix = os.path.splitext(basename)  # noqa: PTH122 (str paths are several times faster than Path)
    return stem if suffix[1:2].isalpha() and len(suffix) <= len(".jpeg") else basename


def _match_keys(image_keys: Iterable[str], entries: Entries, normalize: Callable[[str], str]) -> Matches:
    entries_by_key: dict[str, RawProposals] = {}
    for entry in entries:
        if entry.image_id is not None and entries_by_key.setdefault(normalize(entry.image_id), entry) is not entry:
            raise InvalidFileError(f"it gives the id {entry.image_id} to more than one image")
    return {index: entries_by_key[key] for index, key in enumerate(image_keys) if key in entries_by_key}


def _strip_zeros(text: str) -> str:
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _get_directory(name: str) -> str:
    return get_directory(name.replace("\\", "/"))


def _get_split_roles(directory: str) -> list[str]:
    """The roles of the path components, innermost last."""
    return list(filter(None, map(get_split_role, directory.split("/"))))


class _Name(NamedTuple):
    list_index: int
    image_id: str | None
    text: str
    components: tuple[str, ...]  # normalized path components


_NamePairs = list[tuple[_Name, _Name]]  # image, entry


def _parse_names(keys: Iterable[tuple[str, str | None]], is_exact: bool) -> list[_Name]:
    """Unless `is_exact`, `val/labels/a.txt` gets the same parts as `val/images/a.jpg`."""
    ignored, names = ("", ".", "..") if is_exact else ("", ".", "..", "images", "labels"), []
    for index, (text, image_id) in enumerate(keys):
        *directories, basename = normalize_name(text).replace("\\", "/").split("/")
        components = (
            *(component for component in directories if component not in ignored),
            basename if is_exact else get_file_stem(basename),
        )
        names.append(_Name(index, image_id, text, components))
    return names


def _match_path_suffixes(images: list[_Name], entries: list[_Name]) -> _NamePairs:
    """Match the longest common path suffixes first. A directory that has a match is excluded from shorter suffixes."""
    matches: _NamePairs = []
    for length in range(max((len(name.components) for name in images), default=0), 0, -1):
        groups = _group_names(
            images, entries, lambda name, length=length: len(name.components) >= length and name.components[-length:]
        )
        pairs = [pair for key, group in groups.items() if key and all(group) for pair in _break_ties(*group)]
        matches += pairs
        image_directories, entry_directories = ({pair[side].components[:-1] for pair in pairs} for side in (0, 1))
        images = [name for name in images if name.components[:-1] not in image_directories]
        entries = [name for name in entries if name.components[:-1] not in entry_directories]
    return matches


def _break_ties(images: list[_Name], entries: list[_Name]) -> _NamePairs:
    """Pair names with one path suffix by the exact spelling of the basename, and then by id."""
    pairs: _NamePairs = []
    for get_key in (lambda name: get_basename(name.text.replace("\\", "/")), lambda name: name.image_id):
        if len(images) == len(entries) == 1:
            break
        groups, images, entries = _group_names(images, entries, get_key).values(), [], []
        for group_images, group_entries in groups:
            if len(group_images) == len(group_entries) == 1:
                pairs.append((group_images[0], group_entries[0]))
            else:
                images += group_images
                entries += group_entries
    if images and len(entries) > 1:
        raise InvalidFileError(f"both {entries[0].text!r} and {entries[1].text!r} match the image {images[0].text!r}")
    if entries and len(images) > 1:
        raise InvalidFileError(f"its name {entries[0].text!r} matches {len(images)} of the annotations' images")
    return [*pairs, *zip(images, entries)]


def _group_names(
    images: list[_Name], entries: list[_Name], get_key: Callable[..., Hashable]
) -> dict[Hashable, tuple[list[_Name], list[_Name]]]:
    groups: dict[Hashable, tuple[list[_Name], list[_Name]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((images, entries)):
        for name in names:
            groups[get_key(name)][side].append(name)
    return groups
