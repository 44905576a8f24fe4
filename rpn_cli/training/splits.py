"""Load a run's training and validation images, keep them disjoint, and verify on resume that they are unchanged."""

import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rpn_cli.data.categories import get_category_indices
from rpn_cli.data.coco_writer import write_annotations
from rpn_cli.data.dataset import Dataset, compute_fingerprint, keep_boxes, select_images
from rpn_cli.data.duplicates import decode_digests, encode_digests, group_duplicates, hash_files
from rpn_cli.data.findings import log_findings
from rpn_cli.data.holdout import group_roboflow_copies, select_holdout
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.layout import get_split_role
from rpn_cli.data.load import get_default_split, list_splits, load_dataset, load_legacy_dataset, require_labels
from rpn_cli.data.options import DataOptions
from rpn_cli.errors import RpnError
from rpn_cli.files import atomic_write
from rpn_cli.training.job import Job
from rpn_cli.training.run_directory import VERSION, RunDirectory, SplitState
from rpn_cli.weights.model_file import read_model

log = logging.getLogger(__name__)

# The holdout for data that has a test split but no validation split.
_DEFAULT_VAL_FRACTION, _MAX_DEFAULT_VAL_IMAGES = 0.2, 5000
_TRAIN_KEY, _VAL_KEY = "the training data", "the validation data"  # of `resume_metadata`
_SAMPLED_BYTES = 4096
_MISREAD_BY_VERSION_1 = ("box-rotated", "box-ignored")  # finding kinds


class Split(NamedTuple):
    dataset: Dataset
    files: ImageFiles

    def select(self, mask: np.ndarray) -> "Split":
        indices = np.flatnonzero(mask)
        return Split(select_images(self.dataset, indices), self.files.select_images(indices))


class Splits(NamedTuple):
    train: Split
    val: Split | None
    state: SplitState
    resume_metadata: Mapping[str, str]  # digests of the data, which must be equal on resume; independent of paths
    checksums: np.ndarray  # of the image files
    generated: Mapping[Path, Split]  # the splits that the run itself selected, by the path of their COCO file

    def save(self, job: Job) -> None:
        directory = RunDirectory(job.out)
        with atomic_write(directory.checksums_file) as file:
            np.save(file, self.checksums)
        for path, split in self.generated.items():
            write_annotations(*split, path)
        directory.write_split_state(self.state)


def load_splits(job: Job, seed: int, inherited_images: str = "") -> Splits:
    """`inherited_images` is the `training_images` of the `init_from` model."""
    if job.val_fraction and (job.val or job.val_split):
        raise RpnError(f"Give `{'val' if job.val else 'val_split'}` or `val_fraction`, not both.")
    if job.val_images and not job.val:
        raise RpnError("`val_images` requires `val`.")
    directory = RunDirectory(job.out)
    version, state = directory.get_initial_version(), directory.read_split_state()
    train, provided_val, holdout_count = _load_data(job, version)
    val_candidates = train if holdout_count else provided_val

    is_new_state = state is None
    if state is None:
        val_ids = None
        if version < VERSION and val_candidates:
            val_ids = _restore_legacy_val_ids(directory, version, val_candidates.dataset, holdout_count, seed)
        state = _select_images(job, train, provided_val, holdout_count, decode_digests(inherited_images), val_ids)
    val, generated = None, {}
    if val_candidates:
        val_mask = np.isin(val_candidates.dataset.image_ids, state.val_ids)
        val = val_candidates.select(val_mask)
        if holdout_count or not val_mask.all():
            generated[directory.val_split] = val
        if holdout_count:
            train = train.select(~val_mask)
    elif job.groups or job.seen:
        raise RpnError("`group` and `seen` are scored in validation, and there is none. Add `val` or `val_fraction`.")
    train = keep_training_categories(job, train)
    if holdout_count:
        generated[directory.train_split_file] = train

    datasets = {_TRAIN_KEY: train.dataset}
    if declared_val := provided_val or val:
        datasets[_VAL_KEY] = declared_val.dataset
    resume_metadata = {_VAL_KEY: "none", "val_fraction": str(job.val_fraction or "not given")}
    resume_metadata |= {key: _describe_dataset(dataset) for key, dataset in datasets.items()}
    if is_new_state and version < VERSION:
        state = state._replace(digest_aliases=_find_reader_changes(job, resume_metadata, datasets))
    resume_metadata = {key: state.digest_aliases.get(digest, digest) for key, digest in resume_metadata.items()}
    directory.validate_resume_metadata(resume_metadata)
    splits = [train, val] if val else [train]
    paths = np.concatenate([split.files.paths for split in splits])
    checksums = _compute_checksums(paths)
    is_modified = _verify_checksums(directory, checksums, paths)
    if len(modified := train.files.paths[is_modified[: len(train.files)]]):
        digests = np.concatenate([decode_digests(state.training_images), hash_files(modified)])
        state = state._replace(training_images=encode_digests(digests))

    for split, purpose in zip(splits, ("train", "validate")):
        if keep_training_categories(job, split).dataset.crowd.all():
            raise RpnError(f"{split.dataset.path} leaves no usable box to {purpose} on.")
    for digest, stored_digest in state.digest_aliases.items():
        log.warning(f"This release reads the same labels as {digest}; the run began with {stored_digest}.")
    if state.on_training_images:
        log.warning("Validating on training images, so the recall does not estimate that on new images.")
    return Splits(train, val, state, resume_metadata, checksums, generated)


def keep_training_categories(job: Job, split: Split) -> Split:
    if not (categories := job.data_options.get("categories")):
        return split
    mask = np.isin(split.dataset.categories, get_category_indices(split.dataset, categories))
    return Split(keep_boxes(split.dataset, mask), split.files)


def _load_data(job: Job, version: int) -> tuple[Split, Split | None, int]:
    """Return the training data, the validation data, and the number of training images to hold out in its absence."""
    options = job.data_options.copy()
    if job.groups or job.seen:  # these score the categories that `categories` excludes from training
        options["categories"] = ()
    train = _validate_split(_load_train_split(job, options, version), "Training")
    image_count = len(train.dataset)
    if job.val_fraction:
        if (holdout_count := max(1, round(job.val_fraction * image_count))) >= image_count:
            raise RpnError(f"`val_fraction={job.val_fraction}` leaves none of the {image_count} images to train on.")
        return train, None, holdout_count
    if job.val:
        return train, _validate_split(_load_val_data(job, job.val, options, train, version), "Validating"), 0
    if job.val_split:
        return train, _validate_split(_load_val_split(job, job.data, options, version), "Validating"), 0
    if not (train_name := train.dataset.split):
        return train, None, 0

    test_names = [name for name in list_splits(job.data, **options) if get_split_role(name) == "test"]
    val_name = get_default_split(job.data, "val", **options)
    if version < VERSION:  # these runs fell back to the test split
        val_name = ("test" if test_names else None) if train_name.lower() == "trainval" else val_name
        if RunDirectory(job.out).read_resume_metadata().get(_VAL_KEY) == "none":  # a declared split may be absent
            val_name = None
    elif get_split_role(train_name) in ("val", "trainval") or get_split_role(val_name or "") == "test":
        val_name = None
    if val_name:
        val = _load_val_split(job, job.data, options, version, val_name)
        if not val.dataset.crowd.all():
            return train, _validate_split(val, "Validating"), 0
        log.warning("The split %r has no usable box, so it is not used for validation.", val_name)
    has_holdout = version == VERSION and test_names and np.count_nonzero(_has_objects(job, train)) > 1
    holdout_count = min(max(1, round(_DEFAULT_VAL_FRACTION * image_count)), _MAX_DEFAULT_VAL_IMAGES)
    return train, None, holdout_count if has_holdout else 0


def _load_split(job: Job, path: Path, options: DataOptions, version: int, keys: list[str]) -> Split:
    """A run of format version 1 or 2 keeps the images that it began with, whose digests it stored under `keys`."""
    if version < VERSION:
        with suppress(RpnError, KeyError, ValueError):
            stored = RunDirectory(job.out).read_resume_metadata()
            counts = (map(int, stored[key].split()[0:4:3]) for key in keys)  # N images and M boxes (…)
            image_count, box_count = map(sum, zip(*counts))
            legacy = Split(*load_legacy_dataset(path, options))
            is_unsplit = _TRAIN_KEY in keys and options.get("split") and not job.data_options.get("split")
            if is_unsplit and len(legacy.dataset) < image_count:  # the data may have had no default split
                legacy = Split(*load_legacy_dataset(path, options | {"split": None}))
            # Predictions that the run read as labels must not become background.
            has_predictions = any(item.kind == "predictions-excluded" for item in legacy.dataset.findings)
            if len(legacy.dataset) == image_count and not (has_predictions and len(legacy.dataset.boxes) < box_count):
                return legacy
    return Split(*load_dataset(path, **options))


def _load_train_split(job: Job, options: DataOptions, version: int) -> Split:
    name = options.get("split") or get_default_split(job.data, "train", **options)
    keys = [_TRAIN_KEY, _VAL_KEY] if job.val_fraction else [_TRAIN_KEY]
    return _load_split(job, job.data, options | {"split": name}, version, keys)


def _load_val_split(job: Job, path: Path, options: DataOptions, version: int, name: str | None = None) -> Split:
    name = name or job.val_split or get_default_split(path, "val", **options)
    is_implicit_test = version == VERSION and not job.val_split and get_split_role(name or "") == "test"
    if is_implicit_test and len(list_splits(path, **options)) > 1:
        raise RpnError(f'{path} has no validation split. To select the model on {name!r}, give `val_split="{name}"`.')
    try:
        return _load_split(job, path, options | {"split": name}, version, [_VAL_KEY])
    except RpnError as error:
        message = str(error).replace("`split`", "`val_split`")
        raise RpnError(message.replace("`images`", "`val_images`") if job.val else message) from error


def _load_val_data(job: Job, path: Path, options: DataOptions, train: Split, version: int) -> Split:
    """`images` applies to `val` too, unless it lacks the validation images or resolves them to training images."""
    image_directories = [job.val_images or options.get("images")]
    if options.get("images") and not job.val_images:
        image_directories.insert(0 if version == 1 else 1, None)
    val, errors = None, []
    for image_directory in image_directories:
        try:
            val = _load_val_split(job, path, options | {"images": image_directory}, version)
        except RpnError as error:
            errors.append(error)
            continue
        if image_directory is None or not np.isin(val.files.paths, train.files.paths).any():
            break
    if not val:
        raise errors[0]
    return val


def _validate_split(split: Split, activity: str) -> Split:
    log_findings(split.dataset)
    require_labels(split.dataset)
    if split.dataset.split:
        log.info("%s on the split %r of %s.", activity, split.dataset.split, split.dataset.path)
    return split


def _select_images(
    job: Job, train: Split, val: Split | None, holdout_count: int, inherited: np.ndarray, val_ids: list[str] | None
) -> SplitState:
    """Select the validation images, unless `val_ids` fixes them, and record the digests of the training images."""
    if not (candidates := train if holdout_count else val):
        return SplitState([], False, encode_digests(np.concatenate([inherited, hash_files(train.files.paths)])), {})
    digests, groups = group_duplicates([train, val] if val else [train])
    if holdout_count:
        groups = group_roboflow_copies(train.files.paths, groups)
    is_inherited = np.isin(groups, groups[np.isin(digests, inherited)])
    image_ids, has_objects = candidates.dataset.image_ids, _has_objects(job, candidates)
    val_mask = np.ones(len(image_ids), bool) if val_ids is None else np.isin(image_ids, val_ids)
    if holdout_count and val_ids is None:
        val_mask = _select_holdout_mask(train.files.paths, groups, holdout_count, has_objects, is_inherited)
        log.info(f"Held out {val_mask.sum():,} of the {len(val_mask):,} training images for validation.")
    train_groups = groups[~val_mask] if holdout_count else groups[: len(train.files)]
    is_trained = is_inherited | np.isin(groups, train_groups)

    is_leaked = val_mask & is_trained[-len(val_mask) :]
    if is_leaked.any() and val_ids is None and (val_mask & ~is_leaked & has_objects).any():
        log.warning(
            f"Excluded {is_leaked.sum():,} of the {val_mask.sum():,} validation images, which duplicate training "
            f"images. First: {candidates.dataset.describe_image(int(is_leaked.argmax()))}"
        )
        val_mask &= ~is_leaked
    training_images = encode_digests(np.concatenate([inherited, digests[is_trained]]))
    return SplitState(image_ids[val_mask].tolist(), bool((val_mask & is_leaked).any()), training_images, {})


def _select_holdout_mask(
    paths: np.ndarray, groups: np.ndarray, count: int, has_objects: np.ndarray, is_inherited: np.ndarray
) -> np.ndarray:
    """[I] bool. If possible, both sides have objects and no validation image was trained on by `init_from`."""
    if len(np.unique(groups)) == 1:
        groups = np.arange(len(paths))
    default_mask = select_holdout(paths, groups, count)

    def generate_masks() -> Iterator[np.ndarray]:
        yield default_mask
        for is_eligible in ~is_inherited, ~is_inherited & np.isin(groups, groups[has_objects]):
            if is_eligible.any():
                eligible_count = min(count, max(1, int(is_eligible.sum()) // 2))  # training keeps at least half
                mask = np.zeros_like(is_eligible)
                mask[is_eligible] = select_holdout(paths[is_eligible], groups[is_eligible], eligible_count)
                yield mask

    for mask in generate_masks():
        if not is_inherited[mask].any() and has_objects[mask].any() and has_objects[~mask].any():
            return mask
    return default_mask


def _has_objects(job: Job, split: Split) -> np.ndarray:
    dataset = keep_training_categories(job, split).dataset
    return dataset.sum_per_image(~dataset.crowd) > 0


def _restore_legacy_val_ids(
    directory: RunDirectory, version: int, dataset: Dataset, holdout_count: int, seed: int
) -> list[str]:
    """The validation images of a run begun with format version 1 or 2, whose holdout was a seeded random sample."""
    if version == 2:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return directory.read_val_split_ids()
    return dataset.image_ids[np.random.default_rng(seed).permutation(len(dataset))[: holdout_count or None]].tolist()


def _describe_dataset(dataset: Dataset) -> str:
    return f"{len(dataset)} images and {len(dataset.boxes)} boxes ({compute_fingerprint(dataset)[:16]})"


def _compute_checksums(paths: np.ndarray) -> np.ndarray:
    """[I, 2] int64: checksums of each file's basename, and of its length and middle bytes (0 if unreadable)."""

    def compute_content_checksum(path: bytes) -> int:
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each of 100,000 files is slow)
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _SAMPLED_BYTES) // 2)
                return size % 2**31 << 32 | zlib.crc32(file.read(_SAMPLED_BYTES))
        except OSError:
            return 0

    separator = os.sep.encode()
    rows = [(zlib.crc32(path.rpartition(separator)[2]), compute_content_checksum(path)) for path in paths.tolist()]
    return np.array(rows, np.int64)


def _verify_checksums(directory: RunDirectory, checksums: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """Return the mask [I] of modified files. Files may be moved or renamed, and up to half repaired in place."""
    if not (directory.run_file.exists() and directory.checksums_file.exists()):
        return np.zeros(len(paths), bool)
    try:
        stored = np.load(directory.checksums_file)
    except (OSError, ValueError, EOFError) as error:
        raise RpnError(
            f"{directory.checksums_file} is corrupt. Remove it to resume without comparing images."
        ) from error
    if stored.shape != checksums.shape:
        raise RpnError(f"Cannot resume {directory.path}: its validation images are not those that it began with.")

    def describe_files(mask: np.ndarray) -> str:
        return f"{mask.sum():,} of {len(mask):,}, first {os.fsdecode(paths[mask.argmax()])}"

    is_renamed, is_modified = (stored != checksums).T
    is_replaced = is_modified & (is_renamed | np.isin(checksums[:, 1], stored[:, 1]) | (is_modified.mean() > 0.5))
    if is_replaced.any():
        raise RpnError(
            f"Cannot resume {directory.path}: the labels now refer to other images than the run began with "
            f"({describe_files(is_replaced)}). Restore them, or choose another `out` for a new run."
        )
    if is_modified.any():
        log.warning("Some image files have changed since the run was saved (%s).", describe_files(is_modified))
    return is_modified


def _find_reader_changes(
    job: Job, resume_metadata: Mapping[str, str], datasets: Mapping[str, Dataset]
) -> dict[str, str]:
    """Map each digest in `resume_metadata` to the stored one, if they differ only by a fix to a label reader.

    For runs of format version 1 or 2. Those store no digest of the label files, so a file counts as unchanged if it is
    older than `run.json`. Of the COCO readers, only that of version 1 gave other boxes.
    """
    directory = RunDirectory(job.out)
    version, stored = directory.get_initial_version(), directory.read_resume_metadata()
    changes = {}
    for key, dataset in datasets.items():
        stored_words, current_words = (
            str(stored.get(key, resume_metadata[key])).split(),
            resume_metadata[key].split(),
        )  # N images and M boxes (…)
        if stored_words == current_words or stored_words[0] != current_words[0]:
            continue
        was_misread = version == 1 and any(finding.kind in _MISREAD_BY_VERSION_1 for finding in dataset.findings)
        if (was_misread and stored_words[:-1] == current_words[:-1]) or (
            (was_misread or dataset.label_format != "coco")
            and not job.data_options.get("box_format")
            and _get_label_mtime(dataset) <= directory.run_file.stat().st_mtime
            and _has_same_category_count(directory, datasets[_TRAIN_KEY], job)
        ):
            changes[resume_metadata[key]] = stored[key]
    return changes


def _get_label_mtime(dataset: Dataset) -> float:
    """Includes the directories of the label files, which a deletion modifies."""
    paths = dataset.label_files.tolist()
    directories = {path.rpartition(os.sep.encode())[0] for path in paths}
    return max(map(os.path.getmtime, [*paths, *directories]), default=np.inf)


def _has_same_category_count(directory: RunDirectory, dataset: Dataset, job: Job) -> bool:
    """Detects a changed `categories` option, which the run did not store."""
    if not directory.last.exists():
        return not job.data_options.get("categories")
    return len(read_model(directory.last).categories) == len(np.unique(dataset.categories[~dataset.crowd]))
