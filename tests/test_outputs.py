import hashlib
import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from PIL import Image

from rpn_cli.errors import RpnError
from rpn_cli.files import MARKER, atomic_write
from rpn_cli.outputs import (
    MANIFEST_NAME,
    check_output,
    check_output_directory,
    find_generated_files,
    is_generated_file,
    remove_files,
    write_label_files,
    write_with_checksum,
)

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and permissions")


def write_file_content(path, content=b"new"):
    with atomic_write(path) as file:
        file.write(content)
    return path


def is_generated(path):
    return path.read_text().startswith("ours")


def check_path(path, inputs=(), overwrite=False):
    check_output(path, is_generated=is_generated, inputs=inputs, overwrite=overwrite)


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file())


def test_new_empty_and_generated_files_may_be_written(tmp_path):
    check_path(tmp_path / "new" / "out.json")
    assert not any(tmp_path.iterdir())
    check_path(write_file_content(tmp_path / "empty", b""))
    check_path(write_file_content(tmp_path / "own", b"ours"))


@pytest.mark.parametrize("content", [b"theirs", b"\xff not even text"])
def test_any_other_file_needs_overwrite(tmp_path, content):
    path = write_file_content(tmp_path / "labels.json", content)
    with pytest.raises(RpnError, match=r"labels\.json.*`overwrite=True`"):
        check_path(path)
    check_path(path, overwrite=True)


@posix
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_never_replaced_by_any_name(tmp_path, link):
    real, alias = write_file_content(tmp_path / "real", b"ours"), tmp_path / "alias"
    link(real, alias)
    for out, read in ((real, alias), (alias, real), (real, os.fsencode(real))):
        with pytest.raises(RpnError, match="inputs"):
            check_path(out, [b"", tmp_path / "gone", read], overwrite=True)


def test_an_unwritable_path_is_rejected_early(tmp_path):
    for path in (tmp_path, write_file_content(tmp_path / "file") / "below", tmp_path / ("n" * 300)):
        with pytest.raises(RpnError, match="Cannot write"):
            check_path(path, overwrite=True)


def test_the_longest_name_can_be_written(tmp_path):
    assert write_file_content(tmp_path / ("n" * 255)).read_bytes() == b"new"


@posix
def test_a_link_is_written_through_and_permissions_stay(tmp_path):
    real, link = tmp_path / "elsewhere" / "real", tmp_path / "link"
    link.symlink_to(real)
    write_file_content(link, b"first")
    real.chmod(0o640)
    write_file_content(link)
    assert link.is_symlink() and real.read_bytes() == b"new" and real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("stop", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path, stop):
    path = write_file_content(tmp_path / "out", b"old")
    with pytest.raises(stop), atomic_write(path) as file:
        file.write(b"half")
        raise stop
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@posix
def test_a_pipe_stays_a_pipe_even_for_a_writer_that_seeks(tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    check_path(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    with atomic_write(pipe) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", "text")
    reader.join()
    assert pipe.is_fifo() and zipfile.ZipFile(io.BytesIO(received[0])).read("a") == b"text"


@posix
def test_redirected_standard_output_is_added_to(tmp_path):
    log = write_file_content(tmp_path / "log", b"before ")
    code = "import pathlib, rpn_cli.files as f\nwith f.atomic_write(pathlib.Path('/dev/stdout')) as o: o.write(b'new')"
    with log.open("ab") as output:
        subprocess.run([sys.executable, "-c", code], stdout=output, check=True, cwd=Path(__file__).parents[1])
    assert log.read_bytes() == b"before new"


def test_visualizations_and_plots_are_generated_files(tmp_path):
    image, figure = Image.effect_noise((300, 300), 50), Figure((1, 1))
    for index in range(30):
        image.save(tmp_path / f"{index:04d}-photo.jpg")
    image.save(tmp_path / "0001-preview.jpg", comment=MARKER)
    figure.savefig(tmp_path / "plot.png", metadata={"Creator": MARKER})
    assert find_generated_files(tmp_path, [*list_files(tmp_path), "missing.png"]) == {"0001-preview.jpg", "plot.png"}


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_plots_of_earlier_releases_are_recognised(tmp_path, suffix):
    for kind, expected in ("recall", True), ("training", False):
        Figure((1, 1)).savefig(tmp_path / f"plot.{suffix}", metadata={"Creator": f"{MARKER}: {kind}"})
        assert is_generated_file(tmp_path / f"plot.{suffix}") is expected


def test_the_checksum_detects_any_modification(tmp_path):
    path = tmp_path / "out.json"
    with write_with_checksum(path) as file:
        file.write(b'[{"score":0.5}]')
    content = path.read_bytes()
    assert is_generated_file(path) and json.loads(content) == [{"score": 0.5}]
    for modified in content.replace(b"5", b"6"), content.rstrip(), content + b"\n", b" " + content:
        assert not is_generated_file(write_file_content(path, modified))


def test_a_directory_loses_only_generated_files(tmp_path):
    for name, content in (("1", b"ours"), ("2", b"ours"), ("3", b"theirs"), ("4", b"ours"), ("deep/5", b"ours")):
        write_file_content(tmp_path / name, content)

    def check_directory(name):
        return check_output_directory(
            tmp_path, is_generated=is_generated, will_write=name.__eq__, inputs=[tmp_path / "4"]
        )

    with pytest.raises(RpnError, match="did not write"):
        check_directory("3")
    with pytest.raises(RpnError, match="inputs"):
        check_directory("4")
    remove_files(check_directory("1"))
    assert list_files(tmp_path) == ["3", "4", "deep/5"]


def export_labels(directory, *names, content=b"0 0.5 0.5 1 1"):
    write_label_files(directory, {name: directory / f"{name}.jpg" for name in names}, [content] * len(names), [])


@pytest.mark.parametrize("correction", [b"corrected", b""])
def test_a_label_file_is_generated_until_it_is_corrected(tmp_path, correction):
    export_labels(tmp_path, "a.txt", "sub/b.txt", content=b"")
    export_labels(tmp_path, "a.txt", "sub/c.txt")
    write_file_content(tmp_path / "a.txt", correction)
    with pytest.raises(RpnError, match=r"a\.txt.*never replaced"):
        export_labels(tmp_path, "a.txt", "d.txt")
    export_labels(tmp_path / "sub", "b.txt")
    assert list_files(tmp_path) == ["a.txt", "sub/b.txt", "sub/c.txt"]
    assert (tmp_path / "a.txt").read_bytes() == correction
    assert find_generated_files(tmp_path, list_files(tmp_path)) == {"sub/b.txt", "sub/c.txt"}


def test_a_label_file_that_is_created_during_inference_is_kept(tmp_path):
    def generate_contents():
        write_file_content(tmp_path / "a.txt", b"drawn by hand")
        yield b"predicted"

    with pytest.raises(RpnError, match=r"a\.txt"):
        write_label_files(tmp_path, {"a.txt": tmp_path / "a.jpg"}, generate_contents(), [])
    assert (tmp_path / "a.txt").read_bytes() == b"drawn by hand"


def test_the_labels_of_another_image_with_the_same_stem_are_kept(tmp_path):
    monday, tuesday = write_file_content(tmp_path / "monday/1.jpg"), write_file_content(tmp_path / "tuesday/1.jpg")
    write_label_files(tmp_path / "labels", {"1.txt": monday}, [b"monday"], [])
    with pytest.raises(RpnError, match=r"monday.*tuesday"):
        write_label_files(tmp_path / "labels", {"1.txt": tuesday}, [b"tuesday"], [])
    moved = monday.parent.rename(tmp_path / "moved") / "1.jpg"
    write_label_files(tmp_path / "labels", {"1.txt": moved}, [b"again"], [])
    assert (tmp_path / "labels/1.txt").read_bytes() == b"again"


@posix
def test_a_manifest_of_an_earlier_release_applies_to_subdirectories_and_links(tmp_path):
    write_file_content(tmp_path / "export/val/a.txt", b"row")
    entry = json.dumps(["val/a.txt", hashlib.sha256(b"row").hexdigest()])
    write_file_content(tmp_path / "export" / MANIFEST_NAME, f'{entry}\n["val/b.t'.encode())
    (tmp_path / "link").symlink_to(tmp_path / "export/val")
    assert find_generated_files(tmp_path / "export/val", ["a.txt"]) == {"a.txt"}
    assert find_generated_files(tmp_path, ["link/a.txt"]) == {"link/a.txt"}
