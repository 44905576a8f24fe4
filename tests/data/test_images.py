import io
import pickle
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from rpn_cli.data import headers
from rpn_cli.data.images import UnreadableImage, read_pixels
from rpn_cli.data.load import load_dataset
from rpn_cli.errors import RpnError

RAMP = np.linspace(0, 1, 60 * 80).reshape(60, 80)


def read_first_image(project):
    _, files = load_dataset(project.directory)
    return files.read(0, files.estimate_value_range())


def encode_16_bit_png(values):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def encode_16_bit_tiff(values, order="<", deflate=False):
    height, width, channels = values.shape
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: channels}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    return {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, 9) + entries + bytes(4) + data


@pytest.mark.parametrize(
    ("mode", "suffix"), [*((mode, "png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")), ("CMYK", "tif")]
)
def test_every_mode_becomes_writable_rgb(project, mode, suffix):
    source_image = project.build_image().convert(mode)
    project.save_image(f"a.{suffix}", source_image)
    pixels = read_first_image(project)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    assert np.array_equal(pixels, np.array(source_image.convert("RGB")))


def test_transparent_pixels_are_white_unless_all_are(project):
    source_image = Image.new("RGBA", (2, 1), (9, 8, 7, 0))
    assert read_pixels(source_image, None).tolist() == [[[9, 8, 7], [9, 8, 7]]]
    source_image.putpixel((1, 0), (0, 0, 0, 255))
    assert read_pixels(source_image, None).tolist() == [[[255, 255, 255], [0, 0, 0]]]
    project.save_image("a.png", Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P"), transparency=0)
    assert read_first_image(project).tolist() == [[[255, 255, 255], [1, 1, 1]]]


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_declared_size_picks_the_frame_else_exif_transposed(project, orientation, suffix):
    path = project.save_image(f"a.{suffix}", orientation=orientation)
    stored = Image.open(project.save_image(f"plain.{suffix}")).convert("RGB")
    stored.getexif()[274] = orientation
    transposed = ImageOps.exif_transpose(stored)
    project.declare_image(path.name, width=transposed.width, height=transposed.height)
    project.declare_image(path.name, width=None)
    project.declare_image(path.name)
    dataset, files = project.load()
    for index, expected in enumerate([transposed, transposed, stored if orientation >= 5 else transposed]):
        assert np.array_equal(files.read(index, None), np.array(expected))
        assert tuple(dataset.sizes[index]) == tuple(files.sizes[index]) == expected.size
    assert np.array_equal(read_pixels(path, None), np.array(transposed))
    with path.open("rb") as file:
        assert np.array_equal(read_pixels(Image.open(file), None), np.array(transposed))


def test_each_exif_decision_is_counted(project):
    for name, size, declared in (("a", (80, 60), (60, 80)), ("b", (80, 60), (80, 60)), ("c", (60, 60), (60, 60))):
        project.save_image(f"{name}.jpg", project.build_image(size), orientation=6)
        project.declare_image(f"{name}.jpg", width=declared[0], height=declared[1])
    assert {finding.kind: finding.examples for finding in project.load()[0].findings} == {
        "exif-upright": ("a.jpg (image 1)",),
        "exif-as-stored": ("b.jpg (image 2)",),
        "exif-assumed-upright": ("c.jpg (image 3)",),
    }


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("brightest", [255, 40])
def test_a_16_bit_copy_gives_the_same_image(project, suffix, brightest):
    grey = (RAMP * brightest).astype(np.uint16)
    project.save_image(f"a.{suffix}", Image.fromarray(grey * 257))
    assert np.array_equal(read_first_image(project), np.dstack([grey] * 3))


@pytest.mark.parametrize(("low", "high"), [(0, 65535), (0, 4095), (0, 1023), (7000, 8000), (-1000, 3000)])
def test_high_bit_depth_values_fill_the_range_with_or_without_one_provided(project, low, high):
    values = (low + RAMP * (high - low)).round().astype(np.int32 if low < 0 else np.uint16)
    path = project.save_image("a.tif", Image.fromarray(values))
    for pixels in (read_first_image(project), read_pixels(path, None)):
        assert np.abs(pixels[..., 0] - RAMP * 255).max() < 1


def test_one_range_serves_the_dataset_and_ignores_a_hot_pixel(project):
    project.save_image("a.png")
    assert load_dataset(project.directory)[1].estimate_value_range() is None
    bright = np.tile((RAMP * 4000).astype(np.uint16), (2, 2))
    bright[5, 5] = 65535
    project.save_image("bright.png", Image.fromarray(bright))
    project.save_image("dim.png", Image.fromarray((RAMP * 1000).astype(np.uint16)))
    _, files = load_dataset(project.directory)
    assert files.estimate_value_range() == (0, 4095)
    assert (files.read(1, (0, 4095))[5, 5, 0], files.read(2, (0, 4095)).max()) == (255, 62)


@pytest.mark.parametrize(
    "encode",
    [
        encode_16_bit_png,
        lambda values: encode_16_bit_png(np.dstack([values, np.full((60, 80), 65535)])),
        encode_16_bit_tiff,
        lambda values: encode_16_bit_tiff(values, ">"),
        lambda values: encode_16_bit_tiff(values, deflate=True),
        lambda values: encode_16_bit_tiff(values, ">", deflate=True),
    ],
)
def test_12_bit_colour_keeps_its_image(project, encode):
    expected = np.array(project.build_image())
    content = encode((expected / 255 * 4095).round())
    (project.directory / "a.tif").write_bytes(content)
    assert np.array_equal(read_first_image(project), expected)
    assert np.array_equal(read_pixels(Image.open(io.BytesIO(content)), None), expected)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "corrupt"),
        (encode_16_bit_tiff(np.zeros((6, 8, 4))), "multi-band"),
        (encode_16_bit_tiff(np.zeros((6, 8, 13))), "multi-band"),
        (encode_16_bit_png(np.zeros((6, 8, 2))), "16-bit channels"),
    ],
    ids=["empty", "text", "four-bands", "thirteen-bands", "grey-with-alpha"],
)
def test_unusable_files_are_rejected_from_their_header(project, content, reason):
    (project.directory / "a.tif").write_bytes(content)
    with pytest.raises(RpnError, match=rf"a\.tif: .*{reason}"):
        load_dataset(project.directory)


def test_floats_are_rejected(project):
    project.save_image("a.tif", Image.fromarray(RAMP.astype(np.float32)))
    with pytest.raises(RpnError, match=r"a\.tif.*floating-point"):
        load_dataset(project.directory)


@pytest.mark.parametrize(("side", "accepted"), [(15_000, True), (21_000, False), (65_000, False)])
def test_the_pixel_limit(project, side, accepted):
    path = project.save_image("a.jpg", orientation=1)
    path.write_bytes(path.read_bytes().replace(struct.pack(">HH", 60, 80), struct.pack(">HH", side, side), 1))
    if accepted:
        assert load_dataset(project.directory)[0].sizes.tolist() == [[side, side]]
    else:
        with pytest.raises(RpnError, match=r"a\.jpg.*400 megapixels"):
            load_dataset(project.directory)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("change", ["cut", "removed", "replaced"])
def test_a_file_that_fails_later_is_named(project, name, change):
    path = project.save_image(name)
    _, files = load_dataset(project.directory)
    if change == "cut":
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    elif change == "removed":
        path.unlink()
    else:
        project.save_image(name, project.build_image((8, 6)))
    with pytest.raises(UnreadableImage, match=name):
        files.read(0, None)


def test_files_can_be_taken_and_pickled(project):
    for seed, name in enumerate(["a.png", "b 猫.png"]):
        project.save_image(name, project.build_image((8 + seed, 6), seed))
    files = pickle.loads(pickle.dumps(load_dataset(project.directory)[1].select_images([1])))
    assert len(files) == 1
    assert np.array_equal(files.read(0, None), np.array(project.build_image((9, 6), 1)))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"icc_profile": b"\xff\xc0" * 40_000}])
def test_the_quick_jpeg_header_agrees_with_pillow(project, options):
    content = project.save_image("a.jpg", project.build_image((301, 7)), **options).read_bytes()
    assert headers._parse_jpeg_header(io.BytesIO(content)) == (301, 7, 1, False)
    for end in range(content.index(b"\xff\xda") - 150, content.index(b"\xff\xda")):
        assert headers._parse_jpeg_header(io.BytesIO(content[:end])) is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_corrupt_bytes_give_a_image_or_an_error_that_names_the_file(project, suffix):
    path = project.save_image(f"a.{suffix}", project.build_image((16, 12)))
    content, rng = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for _ in range(40):
        corrupt = content.copy()
        corrupt[rng.integers(0, 200, 2)] ^= (1 << rng.integers(0, 3, 2)).astype(np.uint8)
        path.write_bytes(corrupt.tobytes())
        try:
            assert read_first_image(project).shape[2] == 3
        except RpnError as error:
            assert path.name in str(error)


def encode_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


@pytest.mark.parametrize("chunk_type", [b"eXIf", b"tEXt", b"iTXt"])
@pytest.mark.parametrize("chunk_sizes", [[10**6], [64], [500, 37, 500, 2000], [12]])
def test_png_orientation_after_the_pixels_is_applied(chunk_type, chunk_sizes, project):
    stored, exif = np.array(project.build_image()), Image.Exif()
    exif[274] = 6
    metadata = {
        b"eXIf": exif.tobytes()[6:],
        b"tEXt": b"Raw profile type exif\0\nexif\n32\n" + exif.tobytes().hex().encode(),
        b"iTXt": b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>',
    }
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", 80, 60, 8, 2, 0, 0, 0))]
    pixel_data = io.BytesIO(zlib.compress(b"".join(b"\0" + row.tobytes() for row in stored)))
    while data := pixel_data.read(chunk_sizes[len(chunks) % len(chunk_sizes)]):
        chunks.append((b"IDAT", data))
    chunks += [(chunk_type, metadata[chunk_type]), (b"tEXt", b"Comment\0" + b"x" * 50), (b"IEND", b"")]
    path = project.directory / "a.png"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks))

    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert expected.shape == (80, 60, 3) and load_dataset(project.directory)[0].sizes.tolist() == [[60, 80]]
    with Image.open(path) as image:
        for actual in (read_first_image(project), read_pixels(path, None), read_pixels(image, None)):
            assert np.array_equal(actual, expected)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_heic_is_read_exif_transposed_without_registering_a_plugin(orientation, tmp_path):
    image = Image.fromarray((np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1]]) * 255).astype(np.uint8))
    image.getexif()[274] = orientation
    heif_file = pillow_heif.from_bytes("RGB", image.size, image.tobytes())
    heif_file.save(path := tmp_path / "a.heic", quality=95, exif=image.getexif().tobytes())
    expected = np.array(ImageOps.exif_transpose(image), float)
    assert headers.read_header(path)[:2] == expected.shape[1::-1]
    assert np.abs(read_pixels(path, None) - expected).mean() < 3
    assert "HEIF" not in Image.OPEN
    with pytest.raises(UnreadableImage):
        read_pixels(path.read_bytes()[:-100], None)


def test_heic_without_its_extra_raises_an_error_that_names_it(tmp_path, monkeypatch):
    pillow_heif.from_bytes("RGB", (8, 8), bytes(192)).save(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(headers.UnsupportedImage, match=r"a\.heic.*pillow-heif"):
        headers.read_header(tmp_path / "a.heic")


@pytest.mark.parametrize(
    ("offset", "fill_value", "expected_count"),
    [(0, None, 0), (0, 65535, 0), (0, 0, 0), (0, 55537, 0), (3000, None, 1), (200, None, 1), (-5000, 0, 1)],
)
def test_saturation_is_reported_once_and_excludes_fill_values(offset, fill_value, expected_count, project, caplog):
    values = (7000 + offset + RAMP * 1000).astype(np.uint16)
    if fill_value is not None:
        values[:, :20] = fill_value
    for name in ("a.png", "b.png"):
        project.save_image(name, Image.fromarray(values))
    _, files = load_dataset(project.directory)
    for index in range(2):
        files.read(index, (7000, 8000))
    messages = [message for message in caplog.messages if "saturate" in message]
    assert len(messages) == expected_count and all("a.png" in text and "7000 to 8000" in text for text in messages)
