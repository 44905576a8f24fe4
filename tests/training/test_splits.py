"""Which images a run trains and validates on."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rpn_cli.data.duplicates import decode_digests
from rpn_cli.data.load import load_dataset
from rpn_cli.errors import RpnError
from rpn_cli.recipe import Recipe
from rpn_cli.training.job import Job
from rpn_cli.training.run_directory import RunDirectory
from rpn_cli.training.splits import load_splits
from tests.data.test_duplicates import make_image, save_images


def write_coco(path, images, directory=None):
    """A COCO file with a cat and a dog on each image. The images lie beside it, or in `directory`."""
    save_images(directory or path.parent, images)
    records = [{"id": index, "file_name": name} for index, name in enumerate(images, 1)]
    boxes = [
        {"image_id": record["id"], "category_id": category, "bbox": [record["id"], 20 * category, 30, 30]}
        for record in records
        for category in (1, 2)
    ]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": records, "annotations": boxes, "categories": categories}))
    return path


def make_images(*seeds):
    return {f"{seed}.jpg": make_image(seed) for seed in seeds}


def get_stems(split):
    return [split.files.get_path(index).stem for index in range(len(split.files))]


def begin_run(job):
    splits = load_splits(job, seed=0)
    splits.save(job)
    run_file = {"version": 3, "initial_version": 3, "identity": splits.resume_metadata}
    RunDirectory(job.out).run_file.write_text(json.dumps(run_file))
    return splits


def convert_to_version_2(job):
    directory = RunDirectory(job.out)
    directory.run_file.write_text(json.dumps({"version": 2, "identity": directory.read_resume_metadata()}))
    directory.split_state_file.unlink()


@pytest.fixture
def job(tmp_path):
    return Job(write_coco(tmp_path / "a" / "labels.json", make_images(1, 2, 3, 4)), tmp_path / "run")


@pytest.fixture
def split_job(tmp_path):
    for split, seeds in (("train", (1, 2, 3)), ("valid", (4,)), ("test", (5,))):
        write_coco(tmp_path / "data" / split / "_annotations.coco.json", make_images(*seeds))
    return Job(tmp_path / "data", tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "train", "val"),
    [
        ({}, "123", "4"),
        ({"val_split": "test"}, "123", "5"),
        ({"data_options": {"split": "test"}}, "5", "4"),
        ({"val_fraction": 0.3}, "13", "2"),
    ],
)
def test_the_splits_of_a_dataset_are_used(split_job, options, train, val):
    splits = load_splits(replace(split_job, **options), seed=0)
    assert (get_stems(splits.train), get_stems(splits.val)) == (list(train), list(val))


@pytest.mark.parametrize("train_name", ["train", "trainval"])
def test_the_test_split_selects_a_model_only_on_request(split_job, job, train_name):
    write_coco(split_job.data / train_name / "_annotations.coco.json", make_images(1, 2, 3, 4, 6))
    if train_name == "train":
        shutil.rmtree(split_job.data / "valid")
        with pytest.raises(RpnError, match='`val_split="test"`'):
            load_splits(replace(job, val=split_job.data), 0)
    job = replace(split_job, data_options={"split": train_name})
    assert get_stems(load_splits(replace(job, val_split="test"), 0).val) == ["5"]
    for splits in (begin_run(job), load_splits(job, 0)):
        assert (get_stems(splits.train), get_stems(splits.val)) == (list("1246"), ["3"])


def test_a_version_2_run_keeps_validating_on_the_test_split(split_job):
    shutil.rmtree(split_job.data / "valid")
    begin_run(replace(split_job, val_split="test"))
    convert_to_version_2(split_job)
    directory = RunDirectory(split_job.out)
    for _ in range(2):
        splits = load_splits(split_job, 0)
        assert (get_stems(splits.train), get_stems(splits.val)) == (list("123"), ["5"])
        directory.write_run_files(splits.resume_metadata, Recipe(), 0)
        splits.save(split_job)
    assert json.loads(directory.run_file.read_text())["version"] == 3


def test_a_version_2_run_resumes_where_the_reader_gives_other_boxes(tmp_path, monkeypatch, caplog):
    data = save_images(tmp_path / "data", make_images(1, 2, 3, 4, 5))
    for index in range(1, 6):
        (data / f"{index}.txt").write_text(f"0 0.{index} 0.5 0.1 0.2\n")
    job = Job(data, tmp_path / "run", val_fraction=0.4)

    def load_shifted_boxes(*arguments, **options):
        dataset, files = load_dataset(*arguments, **options)
        return replace(dataset, boxes=dataset.boxes - 1), files

    with monkeypatch.context() as patch:
        patch.setattr("rpn_cli.training.splits.load_dataset", load_shifted_boxes)
        patch.setattr("rpn_cli.training.splits.select_holdout", lambda *_: np.array([1, 0, 0, 0, 1], bool))
        begin_run(job)
    with pytest.raises(RpnError, match="the training data was"):
        load_splits(job, 0)
    convert_to_version_2(job)

    mtime = (job.out / "run.json").stat().st_mtime
    os.utime(data / "2.txt", (mtime + 1, mtime + 1))
    with pytest.raises(RpnError, match="the training data was"):
        load_splits(job, 0)
    os.utime(data / "2.txt", (mtime - 1, mtime - 1))
    for _ in range(2):
        splits = load_splits(job, 0)
        assert get_stems(splits.val) == ["1", "5"] and "the run began with 3 images and 3 boxes" in caplog.text
        splits.save(job)
    (data / "2.txt").write_text("0 0.5 0.5 0.3 0.3\n")
    os.utime(data / "2.txt", (mtime - 1, mtime - 1))
    with pytest.raises(RpnError, match="the training data was"):
        load_splits(job, 0)


def test_a_version_2_run_resumes_without_the_options_that_its_data_now_requires(tmp_path):
    data = save_images(tmp_path / "data", make_images(1, 2, 3, 4, 5))
    for stem in (1, 2, 9):
        (data / f"{stem}.txt").write_text("0 0.5 0.5 0.1 0.2\n")
    job = Job(data, tmp_path / "run")
    begin_run(replace(job, data_options={"skip_missing": True, "unlabelled": "background"}))
    with pytest.raises(RpnError, match=r"`skip_missing|`unlabelled"):
        load_splits(job, 0)
    convert_to_version_2(job)
    assert get_stems(load_splits(job, 0).train) == list("12345")


def write_yolo_splits(directory):
    for split, seeds in ("train", (1, 2, 3, 4)), ("val", (5, 6, 7)):
        save_images(directory / split, make_images(*seeds))
        for seed in seeds[:-1]:
            (directory / split / f"{seed}.txt").write_text(f"0 0.{seed} 0.5 0.1 0.2\n")
    (directory / "data.yaml").write_text("train: train\nval: val\nnames: [cat]\n")
    return directory


@pytest.mark.parametrize("val_fraction", [None, 0.25])
@pytest.mark.parametrize("has_yaml", [False, True])
def test_a_version_2_run_keeps_background_images_with_labels_in_another_format(tmp_path, has_yaml, val_fraction):
    data = write_yolo_splits(tmp_path / "data")
    if not has_yaml:
        (data / "data.yaml").unlink()
    job = Job(data, tmp_path / "run", val_fraction=val_fraction, data_options={"label_format": "yolo"})
    expected = begin_run(job)
    convert_to_version_2(job)
    for name in "train/4.xml", "val/7.xml":
        (data / name).write_text("<annotation><object><name>cat</name></object></annotation>")
    assert get_stems(load_splits(replace(job, out=tmp_path / "new", val_fraction=None), 0).train) == list("123")
    splits = load_splits(job, 0)
    assert (get_stems(splits.train), get_stems(splits.val)) == (get_stems(expected.train), get_stems(expected.val))


def test_a_version_2_run_keeps_only_the_split_with_the_exact_name(tmp_path):
    data = write_yolo_splits(tmp_path / "data")
    (data / "data.yaml").unlink()
    job = Job(data, tmp_path / "run")
    begin_run(job)
    convert_to_version_2(job)
    (save_images(data / "training", make_images(8)) / "8.txt").write_text("0 0.5 0.5 0.1 0.2\n")
    assert get_stems(load_splits(replace(job, out=tmp_path / "new"), 0).train) == list("12348")
    assert get_stems(load_splits(job, 0).train) == list("1234")


def test_a_version_2_run_resumes_without_a_declared_validation_split_that_is_absent(tmp_path):
    data = write_yolo_splits(tmp_path / "data")
    shutil.rmtree(data / "val")
    (data / "data.yaml").write_text("train: train\nnames: [cat]\n")
    job = Job(data, tmp_path / "run")
    begin_run(job)
    (data / "data.yaml").write_text("train: train\nval: val\nnames: [cat]\n")
    with pytest.raises(RpnError, match="does not exist"):
        load_splits(job, 0)
    convert_to_version_2(job)
    splits = load_splits(job, 0)
    assert (get_stems(splits.train), splits.val) == (list("1234"), None)


@pytest.mark.parametrize("val_fraction", [None, 0.25])
def test_a_version_2_run_keeps_all_images_of_data_that_now_has_splits(job, val_fraction):
    job = replace(job, data=job.data.parent, val_fraction=val_fraction)
    expected = get_stems(begin_run(job).train)
    convert_to_version_2(job)
    (job.data / "train.txt").write_text("1.jpg\n2.jpg\n3.jpg\n")
    (job.data / "val.txt").write_text("4.jpg\n")
    assert get_stems(load_splits(Job(job.data, job.out / "new"), 0).train) == list("123")
    assert get_stems(load_splits(job, 0).train) == expected


def test_validation_excludes_the_training_images_of_init_from(job, tmp_path):
    job = replace(job, data=write_coco(job.data, make_images(*range(10, 30))), val_fraction=0.2)
    first = load_splits(job, 0)
    inherited = first.state.training_images
    assert get_stems(load_splits(job, 0, inherited).val) == get_stems(first.val)

    write_coco(job.data, make_images(*range(10, 50)))
    second = load_splits(job, 0, inherited)
    assert len(second.val.files) == 8 and not set(get_stems(second.val)) & set(get_stems(first.train))
    assert len(decode_digests(second.state.training_images)) == 32

    other = Job(write_coco(tmp_path / "b" / "labels.json", make_images(1, 2)), job.out, val=job.data)
    assert set(get_stems(load_splits(other, 0, inherited).val)).isdisjoint(get_stems(first.train))
    all_images = load_splits(replace(job, val_fraction=None), 0).state.training_images
    assert load_splits(job, 0, all_images).state.on_training_images


def test_the_holdout_has_objects_where_most_images_have_none(job):
    data = json.loads(write_coco(job.data, make_images(*range(10))).read_text())
    job.data.write_text(json.dumps(data | {"annotations": data["annotations"][:4]}))
    splits = load_splits(replace(job, val_fraction=0.2), 0)
    assert len(splits.val.dataset.boxes) == len(splits.train.dataset.boxes) == 2


def test_a_holdout_of_every_image_is_rejected(job):
    with pytest.raises(RpnError, match="`val_fraction"):
        load_splits(replace(job, val_fraction=0.99), 0)


def test_other_data_gives_its_validation_split(job, split_job):
    job = replace(job, data=write_coco(job.data, make_images(8, 9)), val=split_job.data)
    assert get_stems(load_splits(job, 0).val) == ["4"]
    assert get_stems(load_splits(replace(job, val_split="test"), 0).val) == ["5"]


@pytest.mark.parametrize("options", [{"val_split": "nope"}, {"val_split": "test", "val_fraction": 0.5}])
def test_a_validation_split_that_cannot_be_used_is_rejected(job, split_job, options):
    for rejected_job in (job, split_job):
        with pytest.raises(RpnError, match=r"`val_split`|no split 'nope'") as error:
            load_splits(replace(rejected_job, **options), 0)
        assert "`split`" not in str(error.value)


def test_duplicates_of_training_images_stay_excluded_on_resume(job, tmp_path, caplog):
    job = replace(job, val=write_coco(tmp_path / "b" / "labels.json", make_images(4, 5, 6)))
    splits = begin_run(job)
    assert get_stems(splits.val) == ["5", "6"] and not splits.state.on_training_images and "1 of the 3" in caplog.text
    make_image(9).save(tmp_path / "b" / "4.jpg")
    assert get_stems(load_splits(job, 0).val) == ["5", "6"]


def test_validating_on_the_training_images_is_labelled(job):
    job = replace(job, val=job.data)
    for splits in (begin_run(job), load_splits(job, 0)):
        assert splits.state.on_training_images and get_stems(splits.val) == get_stems(splits.train)
    copies = write_coco(job.data, {f"{index}.jpg": make_image(0) for index in range(4)})
    assert load_splits(Job(copies, job.out / "other", val_fraction=0.5), 0).state.on_training_images


@pytest.mark.parametrize(("val_names", "has_separate_directory"), [((5, 6), False), ((5, 6), True), ((1, 2), True)])
def test_images_applies_to_val_unless_it_has_a_separate_directory(tmp_path, val_names, has_separate_directory):
    images, val = tmp_path / "far" / "away", tmp_path / "b" / "val.json"
    train = write_coco(tmp_path / "a" / "train.json", make_images(1, 2), images)
    directory = val.parent if has_separate_directory else images
    write_coco(val, {f"{name}.jpg": make_image(10 + name) for name in val_names}, directory)
    splits = load_splits(Job(train, tmp_path / "run", data_options={"images": images}, val=val), 0)
    assert splits.val.files.get_path(0).parent.samefile(directory) and len(splits.val.files) == 2


def test_missing_validation_images_name_val_images(job, tmp_path):
    val = write_coco(tmp_path / "b" / "val.json", make_images(7), tmp_path / "far" / "away")
    with pytest.raises(RpnError, match=r"`val_images`.*7\.jpg"):
        load_splits(replace(job, val=val, data_options={"images": job.data.parent}), 0)


@pytest.mark.parametrize("options", [{}, {"val_fraction": 0.3}])
def test_unseen_categories_reach_validation_alone(split_job, options):
    job = replace(split_job, data_options={"categories": ["cat"]}, **options)
    assert set(load_splits(job, 0).val.dataset.categories) == {0}
    splits = load_splits(replace(job, seen=["cat"]), 0)
    assert (set(splits.train.dataset.categories), set(splits.val.dataset.categories)) == ({0}, {0, 1})


def test_the_saved_split_decides_and_another_fraction_is_rejected(job, monkeypatch):
    job = replace(job, val_fraction=0.5)
    first = begin_run(job)
    monkeypatch.delattr("rpn_cli.training.splits.group_duplicates")
    assert get_stems(load_splits(job, 0).val) == get_stems(first.val)
    with pytest.raises(RpnError, match=r"val_fraction was 0\.5 and is now 0\.25"):
        load_splits(replace(job, val_fraction=0.25), 0)


@pytest.mark.parametrize("option", ["val", "val_fraction"])
def test_adding_validation_on_resume_is_rejected(job, option):
    begin_run(job)
    with pytest.raises(RpnError, match="the validation data was none"):
        load_splits(replace(job, **{option: job.data if option == "val" else 0.5}), 0)


def test_a_run_of_version_1_keeps_its_leaky_data(job, tmp_path):
    frames = write_coco(tmp_path / "video" / "labels.json", make_images(*range(10)))
    job.out.mkdir()
    identity = {"head": "classic", "--init-from": "not given"}
    RunDirectory(job.out).run_file.write_text(json.dumps({"version": 1, "identity": identity}))
    leaky = write_coco(tmp_path / "b" / "labels.json", make_images(4, 5))
    assert get_stems(load_splits(replace(job, val=leaky), 0).val) == ["4", "5"]
    splits = load_splits(replace(job, data=frames, val_fraction=0.3), 0)
    assert get_stems(splits.val) == [str(index) for index in sorted(np.random.default_rng(0).permutation(10)[:3])]


@pytest.mark.parametrize("change", ["names swapped", "files swapped", "another file", "another directory"])
def test_labels_that_lead_to_other_images_are_rejected(job, tmp_path, change):
    begin_run(job)
    text, directory = job.data.read_text(), job.data.parent
    if change == "names swapped":
        job.data.write_text(text.replace("1.jpg", "x").replace("2.jpg", "1.jpg").replace('"x"', '"2.jpg"'))
    elif change == "files swapped":
        save_images(directory, {"1.jpg": make_image(2), "2.jpg": make_image(1)})
    elif change == "another file":
        job.data.write_text(text.replace("1.jpg", "9.jpg"))
        save_images(directory, make_images(9))
    else:
        masks = save_images(tmp_path / "other", {name: Image.new("L", (160, 120)) for name in make_images(1, 2, 3, 4)})
        job = replace(job, data_options={"images": masks})
    with pytest.raises(RpnError, match="other images"):
        load_splits(job, 0)


def test_images_may_move_be_renamed_or_be_repaired(job, tmp_path):
    corrupt = job.data.parent / "3.jpg"
    content = corrupt.read_bytes()
    corrupt.write_bytes(content[:-500])
    begin_run(job)
    corrupt.write_bytes(content)
    moved = shutil.move(job.data.parent, tmp_path / "moved")
    (moved / "1.jpg").rename(moved / "one.jpg")
    (moved / "labels.json").write_text((moved / "labels.json").read_text().replace("1.jpg", "one.jpg"))
    assert get_stems(load_splits(replace(job, data=moved / "labels.json"), 0).train) == ["one", "2", "3", "4"]
