"""Files on the Hugging Face hub. huggingface_hub is slow to import, so each function imports it."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from threading import Event, Thread
from typing import TYPE_CHECKING

from rpn_cli.errors import RpnError, describe_root_cause

if TYPE_CHECKING:
    from huggingface_hub.utils import HfUri

log = logging.getLogger(__name__)

PROBE_TIMEOUT_SECONDS = 2.0
_SCHEME = re.compile(r"^(hf|https?)://?")  # `Path` collapses the two slashes


def is_hub_uri(name: str) -> bool:
    return bool(_SCHEME.match(name))


def parse_hub_uri(name: str) -> "HfUri":
    """Parse an `hf://` URI, a URL on the hub, or a bare `USER/NAME`."""
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import parse_hf_uri

    try:
        uri = parse_hf_uri(_SCHEME.sub(r"\1://", name) if is_hub_uri(name) else f"hf://{name}", constants.ENDPOINT)
    except errors.HfUriError as error:
        raise RpnError(f"{name} is not hf://USER/NAME[@REVISION][/PATH] or a URL on the hub. {error.msg}") from error
    if uri.is_bucket:
        raise RpnError(f"{name} is in a bucket, not a repository. Download the file and pass its path.")
    return uri


def fetch_pinned_file(uri: "HfUri") -> Path:
    """Return the cached file without any request, or else download it."""
    try:
        return _get_cached_path(uri) or _download_file(uri)
    except Exception as error:  # of the hub, its HTTP client or the file system
        raise RpnError(
            f"Cannot download {uri.to_url()} ({describe_root_cause(error)}). Download the weights elsewhere, and "
            "pass that file as `weights`."
        ) from error


def fetch_latest_file(name: str, default_names: Sequence[str], list_siblings: Callable[[Path], Sequence[str]]) -> Path:
    """Return the file at the URI `name`, or the first of `default_names` in the directory at that URI.

    The files that `list_siblings` names are downloaded beside it, if they exist. The cache serves if the hub is
    unreachable.
    """
    from huggingface_hub import errors

    uri = parse_hub_uri(name)
    candidates = [uri] if uri.path_in_repo else []
    candidates += [replace(uri, path_in_repo=str(PurePosixPath(uri.path_in_repo, file))) for file in default_names]

    def download_if_exists(file_uri: "HfUri") -> Path | None:
        try:
            return _download_file(file_uri)
        except errors.RemoteEntryNotFoundError:
            return None

    try:
        # The library retries each uncached file with backoff, and most candidates and siblings do not exist.
        cached = next(((candidate, path) for candidate in candidates if (path := _get_cached_path(candidate))), None)
        if cached and not _is_reachable(cached[0]):
            log.info("The hub is unreachable. Using the cached copy of %s.", name)
            return cached[1]
        for candidate in candidates:
            if path := download_if_exists(candidate):
                for sibling in list_siblings(path):
                    download_if_exists(get_sibling_uri(candidate, sibling))
                return path
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise RpnError(
            f"The hub has no {uri.id}{f'@{uri.revision}' if uri.revision else ''} that this user may read. "
            "For a private or gated model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # of the hub, its HTTP client or the file system
        raise RpnError(f"Cannot download {name} ({describe_root_cause(error)}).") from error
    raise RpnError(f"{name} has no {candidates[0].path_in_repo}. Name a file as in hf://{uri.id}/FILE.")


def get_sibling_uri(uri: "HfUri", file_name: str) -> "HfUri":
    return replace(uri, path_in_repo=str(PurePosixPath(uri.path_in_repo).with_name(file_name)))


def _get_cached_path(uri: "HfUri") -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(uri.id, uri.path_in_repo, revision=uri.revision, repo_type=uri.type)
    return Path(path) if isinstance(path, str) else None


def _download_file(uri: "HfUri") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(uri.id, uri.path_in_repo, revision=uri.revision, repo_type=uri.type))


def _is_reachable(uri: "HfUri") -> bool:
    """Whether the hub serves the repository within `PROBE_TIMEOUT_SECONDS`."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    url, responded = hf_hub_url(uri.id, uri.path_in_repo, revision=uri.revision, repo_type=uri.type), Event()

    def request_metadata() -> None:
        try:
            if not get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_SECONDS).commit_hash:  # a captive portal
                return
        except (errors.RemoteEntryNotFoundError, errors.RevisionNotFoundError):
            pass
        except Exception:  # a connection, proxy or server error
            return
        responded.set()

    thread = Thread(target=request_metadata, daemon=True)  # the request's timeout does not cover name resolution
    thread.start()
    thread.join(PROBE_TIMEOUT_SECONDS)
    return responded.is_set()
