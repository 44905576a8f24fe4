"""Naming conventions: the split that a file or directory name denotes, and what a directory contains."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from rpn_cli.data.paths import count_common_parts, get_directory

ROLES = {"train": "train", "training": "train", "trainval": "trainval", "test": "test", "testing": "test"}
ROLES |= dict.fromkeys(("val", "valid", "validate", "validation", "minival", "eval"), "val")
# Spellings of one split. A split such as "minival" or "train2" may be a subset or another fold.
SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validate", "validation"),
    "test": ("test", "testing"),
}
IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages", "pngimages", "jpeg", "jpg", "jpgs", "png", "photos"}
IMAGE_WORDS |= {"pictures", "pics"}
LABEL_WORDS = {"annotations", "annotation", "annots", "annot", "anno", "annos", "ann", "anns", "labels", "label"}
LABEL_WORDS |= {"xml", "xmls", "json", "jsons", "txt", "txts", "voc", "pascal", "yolo", "darknet", "labelme"}
# Directories of images that were derived from the dataset's images, and have the same stems.
DERIVED = re.compile(
    r"masks?|seg|segs|segmentation\w*|depths?|thumbs?|thumbnails?|previews?|overlays?|gt|groundtruth|truth|trimaps?"
    r"|vis|viz|visuali[sz]\w+|preds?|predict\w*|labels?|annots?|annotations?"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_a-zA-Z]+")


@lru_cache(4096)
def list_words(name: str) -> tuple[str, ...]:
    """For "JPEGImages/train_2017": jpeg, images, train and 2017."""
    return tuple(word.lower() for word in _WORD.findall(name))


def list_key_words(directory: str) -> tuple[str, ...]:
    """The words that a label directory shares with its image directory: all but "images", "labels" and the like."""
    return tuple(word for word in list_words(directory) if word not in IMAGE_WORDS and word not in LABEL_WORDS)


def get_split_role(name: str) -> str | None:
    """Which of train, val, trainval and test a name denotes."""
    roles = {ROLES[word] for word in list_words(name) if word in ROLES}
    if roles == {"train", "val"}:
        return "trainval"
    return roles.pop() if len(roles) == 1 else None


@lru_cache(4096)
def get_split_name(directory: str) -> str | None:
    """The split that a relative directory is in, without words such as "images"."""
    parts = [part for part in reversed(directory.split("/")) if get_split_role(part)]
    if not parts:
        return None
    # The innermost part, preferring standard names. In val/train, "train" is a category.
    part = min(parts, key=lambda part: (not is_standard_split(part), get_split_role(part) in ("train", "trainval")))
    key_words = list_key_words(part)
    return key_words[0] if len(key_words) == 1 and len(list_words(part)) > 1 else part


def get_directory_role(directory: str) -> str | None:
    """Which of train, val and test a relative directory is in."""
    role = get_split_role(get_split_name(directory) or "")
    return None if role == "trainval" else role


def find_dataset_prefix(paths: Iterable[str]) -> str:
    """The common directory of relative `paths` with a final slash, if there are several splits below it; else "".

    Its name denotes no split: test-1/train and test-1/valid are train and valid.
    """
    directories = {f"{get_directory(path)}/" for path in paths}
    first, last = (select(directories, default="").split("/")[:-1] for select in (min, max))
    prefix = "".join(f"{part}/" for part in first[: count_common_parts(first, last)])
    roles = {get_directory_role(directory.removeprefix(prefix)) for directory in directories}
    return prefix if len(roles - {None}) > 1 else ""


def strip_role(name: str) -> tuple[str, ...]:
    """The key words without "train", "val" and the like: equal for the corresponding paths of two splits."""
    return tuple(word for word in list_key_words(name) if word not in ROLES)


def is_standard_split(name: str) -> bool:
    """True for "val2017" and "train_images"; false for "covid_test_kits"."""
    return all(word in ROLES or word.isdigit() for word in list_key_words(name))


def is_label_directory(name: str) -> bool:
    """True for "Annotations" and "train_labels"; false for "fruit_yolo", which is a dataset."""
    return not LABEL_WORDS.isdisjoint(list_words(name)) and all(word in ROLES for word in list_key_words(name))


def is_derived(directory: str) -> bool:
    """Whether a part of the relative path is named like a directory of masks or thumbnails."""
    names = (
        "".join(word for word in list_words(part) if word.isalpha() and word not in IMAGE_WORDS and word not in ROLES)
        for part in directory.split("/")
    )
    return any(map(DERIVED.fullmatch, names))


def select_splits(name: str, splits: Collection[str]) -> list[str]:
    """The split with that name; else those with its role, so that "val" selects "valid" and "val2017".

    "train", "val" and "test" always include their `SPELLINGS`, in any letter case.
    """
    matches = [name] if name in splits else [split for split in splits if split.casefold() == name.casefold()]
    if matches and name in SPELLINGS:
        return [split for split in splits if split.lower() in SPELLINGS[name]]
    return matches or [
        split for split in splits if name.lower() in ROLES and get_split_role(split) == ROLES[name.lower()]
    ]
