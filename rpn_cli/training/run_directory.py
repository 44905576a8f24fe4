"""A run directory: its lock, the settings and split that the run began with, and its metrics."""

import errno
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event
from typing import Any, NamedTuple

import filelock
import msgspec

from rpn_cli.errors import RpnError
from rpn_cli.files import PARTIAL_SUFFIX, atomic_write, report_write_errors
from rpn_cli.recipe import Recipe
from rpn_cli.recipe.loading import format_toml
from rpn_cli.weights.sources import BEST_MODEL_FILE, LAST_MODEL_FILE

VERSION = 3
_LOCK_TIMEOUT_SECONDS = 7  # a requeued job may start while its predecessor's processes are still exiting
# Without `flock`, as on many cluster file systems, the holder renews a lease. An expired lease is taken over.
_LEASE_SECONDS = 60.0


class SplitState(NamedTuple):
    """The content of `splits.json`, which is computed when a run begins and reused on resume."""

    val_ids: list[str]
    on_training_images: bool  # validation includes training images
    training_images: str  # see `Model.training_images`
    digest_aliases: dict[str, str]  # from a data digest under the corrected readers to the one in `run.json`


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_file, self.recipe_file = path / "run.json", path / "recipe.toml"
        self.metrics_file, self.state_file = path / "metrics.jsonl", path / "state.safetensors"
        self.best, self.last = path / BEST_MODEL_FILE, path / LAST_MODEL_FILE
        self.train_split_file, self.val_split = path / "split-train.json", path / "split-val.json"
        self.pseudo_labels_file, self.labelling_progress_file = path / "pseudo-labels.npz", path / "labelling.npz"
        self.checksums_file, self.split_state_file = path / "images.npy", path / "splits.json"
        self.curves_file, self.batch_visualization = path / "curves.png", path / "batch.jpg"
        self.tensorboard = path / "tensorboard"
        self._is_lock_lost: Callable[[], bool] = lambda: False

    @contextmanager
    def acquire_lock(self, resume_metadata: dict[str, Any], resume: bool) -> Iterator[None]:
        """Lock the directory, then check that it is unused or holds a run with the same `resume_metadata`."""
        with ExitStack() as stack:
            with report_write_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                self._is_lock_lost = stack.enter_context(lock_directory(self.path))
            self.validate_no_overwrite(resume)
            self.validate_resume_metadata(resume_metadata)
            yield

    def verify_lock(self) -> None:
        """Raise if this object acquired the lock and has since lost it. Call it before each write."""
        if self._is_lock_lost():
            raise RpnError(
                f"This run lost its lock on {self.path}, so another run may be writing there. "
                "It stopped without saving. Once no other run is active, continue with `resume=True`."
            )

    def validate_no_overwrite(self, resume: bool) -> None:
        if not self.run_file.exists():
            for file in vars(self).values():
                if isinstance(file, Path) and file != self.path and file.exists():
                    raise RpnError(f"{file} exists, and a run would overwrite it. Choose another `out`.")
        elif not resume:
            raise RpnError(
                f"{self.path} already holds a run. Add `resume=True` to continue it unchanged, or choose another `out`."
            )
        elif not self.state_file.exists() and (self.last.exists() or self.best.exists()):
            raise RpnError(
                f"{self.state_file} is missing, so the run cannot resume, and a restart would overwrite its models. "
                "To train them further, pass the directory as `init_from`, with another `out`."
            )

    def read_resume_metadata(self) -> dict[str, Any]:
        """The settings and data digests that the run began with; empty if there is no run yet."""
        return self._read_run_file()[0]

    def get_initial_version(self) -> int:
        """The format version that the run began with, which determines how it selects its validation data."""
        return self._read_run_file()[1]

    def _read_run_file(self) -> tuple[dict[str, Any], int]:
        if not self.run_file.exists():
            return {}, VERSION
        try:
            stored = json.loads(self.run_file.read_bytes())
            if stored["version"] > VERSION:
                raise RpnError(f"{self.path} has format version {stored['version']}, which needs a newer rpn.")
            resume_metadata = (
                _migrate_version_1(stored["identity"]) if stored["version"] == 1 else dict(stored["identity"])
            )
            # Version 2 rewrote the version of a resumed version 1 run, but never added the key `val_fraction`.
            return resume_metadata, int(stored.get("initial_version", 2 if "val_fraction" in resume_metadata else 1))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RpnError(f"{self.run_file} is corrupt.") from error

    def read_split_state(self) -> SplitState | None:
        if not (self.run_file.exists() and self.split_state_file.exists()):
            return None
        try:
            return msgspec.convert(SplitState(**json.loads(self.split_state_file.read_bytes())), SplitState)
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            raise RpnError(f"{self.split_state_file} is corrupt. Remove it to select the split again.") from error

    def write_split_state(self, state: SplitState) -> None:
        with atomic_write(self.split_state_file) as file:
            file.write(json.dumps(state._asdict()).encode())

    def read_val_split_ids(self) -> list[str]:
        return [str(image["id"]) for image in json.loads(self.val_split.read_bytes())["images"]]

    def validate_resume_metadata(self, resume_metadata: dict[str, Any]) -> None:
        """A recipe setting missing from `run.json` had its default. Other keys are compared if both sides have them."""
        stored = self.read_resume_metadata()
        if not stored:
            return
        previous, current = json.loads(
            json.dumps([asdict(Recipe()) | stored, resume_metadata])
        )  # converts tuples to lists
        if changed := [key for key in previous if current.get(key, previous[key]) != previous[key]]:
            changes = "; ".join(f"{key} was {previous[key]} and is now {current[key]}" for key in changed)
            raise RpnError(f"Cannot resume {self.path}: {changes}. Choose another `out` for a new run.")

    def write_run_files(self, resume_metadata: dict[str, Any], recipe: Recipe, step: int) -> None:
        """Write `run.json` and `recipe.toml`, and remove partial files and the metrics logged after `step`."""
        self.verify_lock()  # compilation may have taken minutes since `acquire_lock`
        for partial_file in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            partial_file.unlink()
        versions = {"version": VERSION, "initial_version": self.get_initial_version()}
        texts = {
            self.run_file: json.dumps(
                {**versions, "identity": self.read_resume_metadata() | resume_metadata}, indent=1
            ),
            self.recipe_file: format_toml(recipe),
            self.metrics_file: "".join(json.dumps(line) + "\n" for line in self.read_metrics() if line["step"] <= step),
        }
        for path, text in texts.items():
            with atomic_write(path) as file:
                file.write(text.encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        text = self.metrics_file.read_bytes() if self.metrics_file.exists() else b""
        try:
            return [json.loads(line) for line in text.split(b"\n")[:-1]]  # a kill may have truncated the last line
        except ValueError as error:
            raise RpnError(f"{self.metrics_file} is corrupt: {error}.") from error

    def read_validations(self) -> list[dict[str, Any]]:
        return [line for line in self.read_metrics() if "validation" in line]

    def append_metrics(self, line: dict[str, Any]) -> None:
        self.verify_lock()
        with report_write_errors(self.metrics_file), self.metrics_file.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _migrate_version_1(resume_metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored no recipe name. That matters for `refine`, whose settings have changed since."""
    resume_metadata["init_from"] = resume_metadata.pop("--init-from")
    return resume_metadata | ({"recipe": "refine"} if resume_metadata["head"] == "refine" else {})


@contextmanager
def lock_directory(directory: Path) -> Iterator[Callable[[], bool]]:
    """Lock `directory`, such that a killed run does not block its successor.

    Yields a function that returns whether the lock has been lost, which only a lease can be.
    """
    if _has_flock(directory):
        with _acquire_lock(filelock.FileLock(directory / ".lock"), _LOCK_TIMEOUT_SECONDS, directory):
            yield lambda: False
        return
    compromised = Event()
    lease = filelock.SoftFileLease(
        directory / ".lease", lease_duration=_LEASE_SECONDS, on_compromise=lambda _: compromised.set()
    )
    with _acquire_lock(lease, 1.5 * _LEASE_SECONDS, directory):
        token = lease.token
        # `on_compromise` lags a takeover by up to two heartbeats, in which a process that was suspended could write.
        yield lambda: compromised.is_set() or getattr(lease.owner, "token", None) != token


def _acquire_lock(lock: filelock.BaseFileLock, timeout: float, directory: Path) -> AbstractContextManager[object]:
    try:
        return lock.acquire(timeout)
    except filelock.Timeout:
        raise RpnError(f"Another run is training into {directory}.") from None


def _has_flock(directory: Path) -> bool:
    if sys.platform == "win32":  # its native locks are released when their process exits
        return True
    import fcntl

    with TemporaryFile(dir=directory) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return False
            raise
    return True
