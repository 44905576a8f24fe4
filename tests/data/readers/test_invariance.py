"""One random dataset in every format and layout gives the same boxes and splits, whatever else is in its directory."""

import json

import numpy as np
import pytest

from rpn_cli.api.export_data import open_export_data
from rpn_cli.data.load import get_default_split, load_dataset
from rpn_cli.errors import RpnError
from rpn_cli.formats.writing import write_proposals
from rpn_cli.proposals import Proposals

SUFFIXES = {"yolo": "txt", "voc": "xml", "labelme": "json"}
# The image directory, the label directory, and the path of a split list.
LAYOUTS = {
    "split first": ("{split}/images", "{split}/labels", None),
    "kind first": ("images/{split}", "labels/{split}", None),
    "one directory": ("{split}", "{split}", None),
    "suffixed": ("{split}_images", "{split}_annotations", None),
    "lists": ("images", "labels", "{split}.txt"),
    "image sets": ("JPEGImages", "Annotations", "ImageSets/Main/{split}.txt"),
}
DOCUMENT_LAYOUTS = {
    "split first": ("{split}/images", "{split}/export"),
    "one directory": ("{split}", "{split}/_annotations"),
    "kind first": ("images/{split}", "annotations/{split}"),
}
CASES = [(name, layout) for name in SUFFIXES for layout in LAYOUTS]
CASES += [("yaml", layout) for layout in ("split first", "kind first", "one directory", "lists")]
CASES += [(name, layout) for name in ("coco", "cvat", "label-studio") for layout in DOCUMENT_LAYOUTS]
STRAY_FILES = {
    "README.txt": "Version 2\n1 2 3 4 5\n",
    "train_log.txt": "epoch 1\n0.3\n",
    "settings.json": '{"zoom": 2}',
    "project.xml": "<project/>",
    "hyp.yaml": "lr: 0.1\nval: true\n",
    "team.yaml": "names: {lead: Ada}",
    "Thumbs.db": b"\xd0\xcf\x11",
    "._a.jpg": b"\0\5",
    "notes.txt": "примечание".encode("cp1251"),
}


def generate_boxes(rng):
    """Boxes by split and stem. Some stems are those of declaration files."""
    stems = rng.permutation(["test", "classes", "labels", "a b", "été", "frame.01", "0007", "x", "y"]).tolist()
    counts = rng.integers(1, 4, len(stems)) * (np.arange(len(stems)) != 1)
    boxes = [np.hstack([rng.integers(0, 30, (n, 2)), rng.integers(2, 30, (n, 2))]).tolist() for n in counts]
    return {"train": dict(zip(stems[:6], boxes[:6])), "val": dict(zip(stems[6:], boxes[6:]))}


def write_dataset(disk, label_format, layout, expected):
    for split, boxes in expected.items():
        templates = (LAYOUTS if label_format in (*SUFFIXES, "yaml") else DOCUMENT_LAYOUTS)[layout]
        images, labels, *rest = (template and template.format(split=split) for template in templates)
        names = [f"{stem}.jpg" for stem in boxes]
        for name in names:
            disk.write_image(f"{images}/{name}")
        if label_format == "coco":
            disk.write_coco(f"{labels}.json", names, boxes=list(boxes.values()))
        elif label_format == "cvat":
            disk.write_cvat(f"{labels}.xml", dict(zip(names, boxes.values())))
        elif label_format == "label-studio":
            disk.write_label_studio(f"{labels}.json", dict(zip(names, boxes.values())))
        else:
            writer = label_format.replace("yaml", "yolo")
            for stem in boxes:
                getattr(disk, f"write_{writer}")(f"{labels}/{stem}.{SUFFIXES[writer]}", boxes[stem])
            if rest[0]:
                disk.write_text(rest[0], "".join(f"./{images}/{name}\r\n" for name in names))
    if label_format == "yaml":
        template = LAYOUTS[layout][2] or LAYOUTS[layout][0]
        disk.write_text(
            "data.yaml", "".join(f"{split}: {template.format(split=split)}\n" for split in expected) + "nc: 1"
        )


def read_boxes(root):
    result = {}
    for role in ("train", "val"):
        dataset, files = load_dataset(root, split=get_default_split(root, role))
        result[role] = {
            files.get_path(i).stem: dataset.boxes[dataset.get_box_slice(i)].round(6).tolist() for i in range(len(files))
        }
    return result


def export_proposals(root, format_name, out):
    source = open_export_data(root, {}, format_name, None)
    proposals = [Proposals(np.array([[1.0, 1, 9, 9]]), np.array([0.5]))] * len(source.dataset)
    write_proposals(out, format_name, source.dataset, source.paths, proposals)


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("label_format", "layout"), CASES)
def test_boxes_and_splits_do_not_depend_on_the_format_or_on_other_files(disk, label_format, layout):
    rng = np.random.default_rng(CASES.index((label_format, layout)))
    expected, root = generate_boxes(rng), disk.directory
    write_dataset(disk, label_format, layout, expected)
    assert read_boxes(root) == expected

    directories = [root, *sorted(path for path in root.rglob("*") if path.is_dir())]
    for name, content in STRAY_FILES.items():
        disk.write_text(directories[rng.integers(len(directories))] / name, content)
    disk.write_image("val.jpg")
    detections = [{"image_id": 1, "bbox": [1, 1, 9, 9], "score": 0.4}]
    disk.write_text(
        "detections.json", json.dumps({"images": [{"id": 1, "file_name": "x.jpg"}], "annotations": detections})
    )
    disk.write_text("detector/x.txt", "0 0.5 0.5 0.2 0.2 0.87\n")
    assert read_boxes(root) == expected

    original = read_files(root)
    for format_name, out in ("yolo", "proposals"), ("coco-dataset", "boxes.json"), ("coco", "val_results.json"):
        export_proposals(root, format_name, root / out)
    assert read_boxes(root) == expected
    assert original.items() <= read_files(root).items()

    root = root.rename(root.with_name("test_labels copy"))
    assert read_boxes(root) == expected

    for directory in sorted(path for path in root.rglob("*") if path.is_dir()):
        renamed = directory.rename(directory.with_name(f"{directory.name}_2"))
        try:
            assert read_boxes(root) == expected, directory
        except RpnError as error:
            assert any(name in str(error) for name in (".jpg", ".txt", ".yaml", ".xml", ".json"))
        renamed.rename(directory)
