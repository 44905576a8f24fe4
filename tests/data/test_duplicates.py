"""Recognising identical files and near-duplicates."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from rpn_cli.data.duplicates import decode_digests, encode_digests, group_duplicates, hash_files, merge_groups
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.load import load_dataset
from rpn_cli.errors import RpnError

SIZE = 160, 120


def make_image(seed, size=SIZE):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 20, size[0] // 20, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def save_images(directory, images):
    for name, image in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name, quality=70)
    return directory


def load_with_boxes(directory, boxes_by_name):
    """`boxes_by_name` gives each file's xywh boxes in pixels."""
    images = [{"id": image_id, "file_name": name} for image_id, name in enumerate(boxes_by_name)]
    annotations = [
        {"image_id": image_id, "bbox": box} for image_id, boxes in enumerate(boxes_by_name.values()) for box in boxes
    ]
    (directory / "labels.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return load_dataset(directory / "labels.json")


def test_each_kind_of_duplicate_joins_the_group_of_its_original(tmp_path):
    train = save_images(tmp_path / "train", {f"{seed}.png": make_image(seed) for seed in range(6)})
    train_boxes = {f"{seed}.png": [[10 * seed + 1, 21, 41, 31], [90, 60, 21, 41]] for seed in range(6)}
    images = {"jpeg.jpg": make_image(2), "half.jpg": make_image(3).resize((80, 60))}
    val = save_images(tmp_path / "val", images | {"other_boxes.jpg": make_image(4), "other_pixels.png": make_image(9)})
    os.link(train / "0.png", val / "link.png")
    shutil.copy(train / "1.png", val / "copy.png")
    val_boxes = {"link.png": [], "copy.png": [[1, 1, 9, 9]], "jpeg.jpg": train_boxes["2.png"][::-1]}
    val_boxes["half.jpg"] = np.divide(train_boxes["3.png"], 2).round().tolist()
    val_boxes |= {"other_boxes.jpg": [[42, 21, 41, 31], [90, 60, 21, 41]], "other_pixels.png": train_boxes["5.png"]}
    _, groups = group_duplicates([load_with_boxes(train, train_boxes), load_with_boxes(val, val_boxes)])
    assert (groups[:6] == groups[6:]).tolist() == [True] * 4 + [False] * 2
    assert len(set(groups)) == 8


@pytest.mark.parametrize("suffix", ["jpg", "bmp"])
def test_a_fixed_camera_gives_no_duplicates_and_no_image_is_decoded(tmp_path, suffix, monkeypatch):
    boxes = {}
    for index in range(12):
        image = make_image(0)
        image.paste((index, 0, 0), (8 + index, 8, 13 + index, 13))
        save_images(tmp_path, {f"{index}.{suffix}": image})
        boxes[f"{index}.{suffix}"] = [[8 + index, 8, 5, 5]] if index < 9 else []
    monkeypatch.delattr(ImageFiles, "read_thumbnail")
    assert len(set(group_duplicates([load_with_boxes(tmp_path, boxes)])[1])) == 12


def test_duplicates_are_found_among_images_that_all_have_the_same_box(tmp_path):
    images = {f"{seed}.png": make_image(seed) for seed in range(40)} | {"z.jpg": make_image(7)}
    save_images(tmp_path, images)
    (tmp_path / "0.png").write_bytes((tmp_path / "0.png").read_bytes()[:-500])
    _, groups = group_duplicates([load_with_boxes(tmp_path, {name: [[0, 0, *SIZE]] for name in images})])
    assert groups[7] == groups[40] and len(set(groups)) == 40


def test_subpixel_motion_does_not_chain_a_video_into_one_group(tmp_path):
    boxes = {}
    for index in range(20):
        image = make_image(0)
        image.putpixel((0, 0), (index, 0, 0))
        save_images(tmp_path, {f"{index}.png": image})
        boxes[f"{index}.png"] = [[10 + 0.4 * index, 10, 30, 30]]
    assert np.bincount(group_duplicates([load_with_boxes(tmp_path, boxes)])[1]).max() == 3


def test_merge_groups_gives_the_transitive_closure():
    rng = np.random.default_rng(0)
    for _ in range(50):
        groupings = [np.unique(rng.integers(0, 25, 20), True, True) for _ in range(2)]
        first, second = (first_indices[inverse] for _, first_indices, inverse in groupings)
        adjacency = (first[:, None] == first) | (second[:, None] == second)
        merged = merge_groups(first, second)
        assert np.array_equal(merged[:, None] == merged, np.linalg.matrix_power(adjacency, 20))


def test_the_record_of_118_000_digests_round_trips_in_under_a_megabyte():
    digests = np.random.default_rng(0).integers(1, 2**48, 118_000, np.uint64)
    text = encode_digests(np.concatenate([digests, digests[:9], np.zeros(1, np.uint64)]))
    assert len(text) < 10**6 and np.array_equal(decode_digests(text), np.sort(digests))
    assert len(decode_digests("")) == 0
    with pytest.raises(RpnError, match="corrupt"):
        decode_digests(text[:-4])


def test_a_digest_covers_every_byte(tmp_path):
    for index in range(3):
        (tmp_path / str(index)).write_bytes(bytes(300_000 + index) + b"x" + bytes(900_000 - index))
    digests = hash_files(np.array([os.fsencode(tmp_path / name) for name in ("0", "1", "2", "0", "missing")]))
    assert len(set(digests[:3])) == 3 and digests[3] == digests[0] and digests[4] == 0
