"""Stacks, no-data values and large images."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from rpn_cli.data import images as decoding
from rpn_cli.data.coco_writer import write_annotations
from rpn_cli.data.dataset import select_images
from rpn_cli.data.images import read_pixels
from rpn_cli.data.load import load_dataset
from rpn_cli.errors import RpnError

RAMP = np.linspace(0, 1, 60 * 80).reshape(60, 80)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_a_stack_or_an_animation_is_rejected(project, suffix):
    path = project.save_image(f"a.{suffix}", save_all=True, append_images=[project.build_image(seed=1)])
    for read in (lambda: load_dataset(project.directory), lambda: read_pixels(path, None)):
        with pytest.raises(RpnError, match=rf"a\.{suffix}.*stack"):
            read()


def test_a_stack_with_one_page_described_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((5, 6, 8), np.uint8), imagej=True, truncate=True)
    with pytest.raises(RpnError, match="stack"):
        read_pixels(tmp_path / "a.tif", None)


def test_a_phone_image_and_a_frame_that_the_caller_chose_are_read(project):
    def save(name):
        return project.save_image(name, save_all=True, append_images=[project.build_image(seed=1)])

    assert read_pixels(save("a.mpo"), None).shape == (60, 80, 3)
    with Image.open(save("a.tif")) as stack:
        stack.seek(1)
        assert np.array_equal(read_pixels(stack, None), project.build_image(seed=1))


@pytest.mark.parametrize("layout", [{}, {"bigtiff": True}, {"byteorder": ">"}])
@pytest.mark.parametrize("stacked", [False, True])
def test_overviews_and_masks_are_not_a_stack(project, layout, stacked):
    path, image = project.directory / "a.tif", np.array(project.build_image())
    with tifffile.TiffWriter(path, **layout) as tiff:
        tiff.write(image)
        tiff.write(np.ones((60, 80), bool), subfiletype=4, photometric="mask")
        tiff.write(image[:9, :9], subfiletype=1)
        tiff.write(image[::4, ::4])
        if stacked:
            tiff.write(image[:50])
    if stacked:
        with pytest.raises(RpnError, match="stack"):
            read_pixels(path, None)
    else:
        assert np.array_equal(read_pixels(path, None), image)


@pytest.mark.parametrize(
    ("fill", "low", "high", "position"),
    [
        *((fill, 7000, 8000, np.s_[20:40, 20:40]) for fill in (0, 65535, -9999, -32768, 32767)),
        (65535, 0, 4095, np.s_[:, 70:]),
        (-9999, 0, 4095, np.s_[:, 70:]),
        (-28672, 7000, 8000, np.s_[10:50, :70]),
        (55537, 7000, 8000, np.s_[10:50, 10:]),
    ],
)
def test_a_no_data_value_does_not_flatten_the_image(project, fill, low, high, position):
    values, data = (low + RAMP * (high - low)).round().astype("i2" if fill < 0 else "u2"), np.ones((60, 80), bool)
    values[position], data[position] = fill, False
    tifffile.imwrite(project.directory / "a.tif", values)
    tifffile.imwrite(project.directory / "b.tif", np.full_like(values, fill))
    _, files = load_dataset(project.directory)
    for pixels in (files.read(0, files.estimate_value_range()), read_pixels(files.get_path(0), None)):
        assert np.abs(pixels[..., 0] - RAMP * 255)[data].max() < 1.5
        assert (pixels[position] == (255 if fill > high else 0)).all()


@pytest.mark.parametrize("bands", [1, 3])
def test_a_tagged_no_data_value_may_be_any(tmp_path, bands):
    values = np.dstack([(7000 + RAMP * 1000).round().astype("u2")] * bands).squeeze()
    values[20:40, 20:40] = 12345
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "12345")])
    assert np.abs(read_pixels(tmp_path / "a.tif", None)[:20, :, 0] - RAMP[:20] * 255).max() < 1


@pytest.mark.parametrize("levels", [(0, 3000), (0, 2000, 3000), (1000, 3000, 65535), (500, 2000, 3000)])
def test_the_flat_areas_of_a_drawing_stay_apart(levels):
    values = np.full((60, 80), levels[0], "u2")
    for position, level in enumerate(levels):
        values[10:20, 10 * position + 10 : 10 * position + 20] = level
    greys = np.unique(read_pixels(Image.fromarray(values), None))
    assert len(greys) == len(levels) and np.diff(greys).min() > 30


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("P", "LA", "RGB", "RGBA", "I;16")),
        *((mode, "tif") for mode in ("RGB", "I", "CMYK")),
        *(("RGB", suffix) for suffix in ("jpg", "webp")),
    ],
)
def test_strips_give_the_same_pixels(project, monkeypatch, mode, suffix, orientation):
    noise = np.random.default_rng(0).integers(0, 256, (23, 17, 4), np.uint8)
    noise[:9, :, 3] = 0
    image = Image.fromarray(noise) if "A" in mode else Image.fromarray(noise[..., 0] if "I" in mode else noise[..., :3])
    path = project.save_image(f"a.{suffix}", image.convert(mode), orientation)
    full = read_pixels(path, None)
    monkeypatch.setattr(decoding, "STRIP_PIXELS", 70)
    for source in (path, path.read_bytes()):
        in_strips = read_pixels(source, None)
        assert np.array_equal(in_strips, full) and in_strips.flags.c_contiguous and in_strips.flags.writeable
    with path.open("rb") as file:
        image_boxes = Image.open(file)
        read_pixels(image_boxes, None)
        assert np.array_equal(image_boxes, Image.open(io.BytesIO(path.read_bytes())))


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_16_bit_colour_in_strips(project, monkeypatch, compression):
    expected = np.array(project.build_image())
    tifffile.imwrite(project.directory / "a.tif", expected.astype("u2") * 257, compression=compression)
    monkeypatch.setattr(decoding, "STRIP_PIXELS", 700)
    assert np.array_equal(read_pixels(project.directory / "a.tif", None), expected)


@pytest.mark.parametrize("change", ["gone", "other mode", "unused"])
def test_a_change_in_pillows_internals_costs_only_memory(project, monkeypatch, change):
    path, real = project.save_image("a.png", project.build_image(), 1), Image.core.map_buffer
    changed = {
        "gone": None,
        "other mode": lambda memory, size, *_: real(memory, size, "raw", 0, ("RGBA", 4 * size[0], 1)),
        "unused": lambda _memory, size, *_: Image.core.new("RGB", size),
    }
    monkeypatch.setattr(Image.core, "map_buffer", changed[change])
    monkeypatch.setattr(decoding, "_decodes_in_place", decoding._decodes_in_place.__wrapped__)
    monkeypatch.setattr(decoding, "STRIP_PIXELS", 700)
    assert np.array_equal(read_pixels(path, None), project.build_image())


MEASURE = """
import pathlib, re, sys
from rpn_cli.data.images import read_pixels
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
before = peak()
read_pixels(pathlib.Path(sys.argv[1]), None)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("mode", "name", "bytes_a_pixel"), [("RGB", "a.jpg", 4), ("RGBA", "a.tif", 4), ("I;16", "a.tif", 5)]
)
def test_decoding_takes_little_more_than_the_image(tmp_path, mode, name, bytes_a_pixel):
    Image.new(mode, (6000, 5000), 0x80808080 if mode == "RGBA" else 9).save(tmp_path / name)
    command = [sys.executable, "-c", MEASURE, tmp_path / name]
    used = int(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert used < 30e6 * bytes_a_pixel + 40e6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [100, 4000, None])
def test_the_callers_pixel_limit_neither_applies_nor_changes(project, monkeypatch, limit):
    paths = [project.save_image(f"a.{suffix}") for suffix in ("jpg", "tif", "png")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with ThreadPoolExecutor(4) as pool:
        assert {pixels.shape for pixels in pool.map(lambda path: read_pixels(path, None), paths * 20)} == {(60, 80, 3)}
    assert limit == Image.MAX_IMAGE_PIXELS


def test_importing_leaves_pillows_limit_alone():
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3


def test_bytes_that_are_no_image_are_rejected():
    with pytest.raises(RpnError, match=r"bytes.*corrupt"):
        read_pixels(b"<html>Not found</html>", None)


def test_a_180_degree_rotation_follows_the_images_whose_size_tells(project):
    stored = project.build_image()
    for name, orientation in (("quarter.png", 6), ("half.png", 3)):
        project.save_image(name, stored, orientation)
        project.declare_image(name)
    dataset, files = project.load()
    assert np.array_equal(files.read(1, None), stored)
    write_annotations(select_images(dataset, [1]), files.select_images([1]), project.directory / "part.json")
    assert np.array_equal(load_dataset(project.directory / "part.json")[1].read(0, None), stored)
