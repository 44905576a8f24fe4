import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from scripts import download_coco

ANNOTATIONS = "/annotations/annotations_trainval2017.zip"
VAL = "/zips/val2017.zip"


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    labels = {f"annotations/{name}.json": name for name in ("instances_val2017", "instances_train2017", "captions")}
    state = SimpleNamespace(requests=[], missing_bytes=0, out=tmp_path / "coco")
    state.files = {
        ANNOTATIONS: create_zip(labels),
        VAL: create_zip({"val2017/1.jpg": "first image", "val2017/2.jpg": "second image"}),
        "/zips/train2017.zip": create_zip({"train2017/3.jpg": "third image"}),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if self.path not in state.files:
                return self.send_error(404)
            body = state.files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) + state.missing_bytes * (self.path == VAL)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        state.run = lambda *arguments: download_coco.main(["--base-url", url, "--out", str(state.out), *arguments])
        yield state
        server.shutdown()


def test_downloads_the_selected_split_and_then_only_missing_files(mirror):
    mirror.run("--splits", "val2017")
    assert read_files(mirror.out) == {
        "annotations/instances_val2017.json": "instances_val2017",
        "val2017/1.jpg": "first image",
        "val2017/2.jpg": "second image",
    }
    mirror.run()
    mirror.run()
    assert mirror.requests == [ANNOTATIONS, VAL, ANNOTATIONS, "/zips/train2017.zip"]
    assert read_files(mirror.out)["train2017/3.jpg"] == "third image"


@pytest.mark.parametrize(
    ("inject_error", "reason"),
    [
        (lambda mirror: mirror.files.pop(VAL), "404"),
        (lambda mirror: setattr(mirror, "missing_bytes", 100), "connection closed"),
        (lambda mirror: mirror.files.update({VAL: b"<html>"}), "not a zip"),
        (lambda mirror: mirror.files.update({VAL: mirror.files[VAL].replace(b"second", b"sec0nd")}), "CRC"),
        (lambda mirror: mirror.files.update({VAL: create_zip({"other/1.jpg": ""})}), "has no val2017"),
    ],
)
def test_a_failed_download_leaves_no_partial_files(mirror, inject_error, reason):
    inject_error(mirror)
    with pytest.raises(SystemExit, match=f"val2017.zip.*{reason}"):
        mirror.run("--splits", "val2017")
    assert [path.name for path in mirror.out.iterdir()] == ["annotations"]


def test_archive_members_cannot_escape_the_directory(mirror, tmp_path):
    mirror.files[VAL] = create_zip({"val2017/1.jpg": "", "val2017/../../../../stray.txt": ""})
    mirror.run("--splits", "val2017")
    assert [path.name for path in tmp_path.iterdir()] == ["coco"]


def test_a_full_disk_is_named_before_the_download(mirror, monkeypatch):
    monkeypatch.setattr(download_coco.shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(SystemExit, match="free disk space"):
        mirror.run()
