#!/usr/bin/env python
"""Download COCO 2017 into data/coco/. Existing files are kept, so an interrupted download can be rerun."""

import argparse
import shutil
import sys
import tempfile
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path, PurePosixPath

from tqdm import tqdm

BASE_URL = "http://images.cocodataset.org"
DEFAULT_DIRECTORY = Path(__file__).resolve().parent.parent / "data" / "coco"
SPLITS = ("val2017", "train2017")
CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = 60


def fetch_members(url: str, directory: Path, names: list[str]) -> None:
    """Extract the files or directories `names` from the zip at `url` into `directory`, each atomically."""
    missing = [name for name in names if not (directory / name).exists()]
    if not missing:
        print(f"Already downloaded: {', '.join(names)}", file=sys.stderr)
        return
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=directory) as temporary:
        archive, unpacked = Path(temporary, "archive.zip"), Path(temporary, "unpacked")
        download_file(url, archive)
        extract_members(archive, unpacked, missing)
        for name in missing:
            (directory / name).parent.mkdir(exist_ok=True)
            (unpacked / name).rename(directory / name)


def download_file(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        if 2 * size > shutil.disk_usage(path.parent).free:
            raise OSError(f"the archive and its contents need about {2 * size / 1e9:.1f} GB of free disk space")
        with tqdm(desc=url.rpartition("/")[2], total=size or None, unit="B", unit_scale=True, disable=None) as bar:
            while chunk := response.read(CHUNK_BYTES):
                bar.update(file.write(chunk))
        if file.tell() < size:
            raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def extract_members(path: Path, directory: Path, names: list[str]) -> None:
    """`extract` checks each file's checksum, makes no links, and writes nothing outside `directory`."""
    with zipfile.ZipFile(path) as archive:
        for name in names:
            members = [member for member in archive.namelist() if PurePosixPath(member).is_relative_to(name)]
            if not members:
                raise zipfile.BadZipFile(f"the archive has no {name}")
            for member in tqdm(members, f"Unpacking {name}", unit="file", disable=None):
                archive.extract(member, directory)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=SPLITS, help="default: both (1 GB and 18 GB)")
    parser.add_argument("--out", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR", help="default: data/coco")
    parser.add_argument("--base-url", default=BASE_URL, metavar="URL", help="a mirror of %(default)s")
    options = parser.parse_args(arguments)

    splits = list(dict.fromkeys(options.splits))
    annotations = [f"annotations/instances_{split}.json" for split in splits]
    archives = {"annotations/annotations_trainval2017.zip": annotations} | {f"zips/{s}.zip": [s] for s in splits}
    for archive, names in archives.items():
        url = f"{options.base_url.rstrip('/')}/{archive}"
        try:
            fetch_members(url, options.out, names)
        except (OSError, ValueError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
            sys.exit(f"Cannot fetch {url}: {error}.")
        except KeyboardInterrupt:
            sys.exit("Stopped. Run the same command again to fetch what is missing.")
    print(*(options.out / name for name in annotations), sep="\n")


if __name__ == "__main__":
    main()
