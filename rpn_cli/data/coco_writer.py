"""Saving a dataset as a COCO annotation file."""

import json
from pathlib import Path

from rpn_cli.data.dataset import Dataset
from rpn_cli.data.images import ImageFiles
from rpn_cli.files import atomic_write


def write_annotations(dataset: Dataset, files: ImageFiles, path: Path) -> None:
    """File names are absolute, so the file is relocatable. If the images move, the option `images` finds them."""
    images = [
        {
            "id": dataset.get_image_id(index),
            "file_name": files.get_path(index).as_posix(),
            "width": width,
            "height": height,
        }
        for index, (width, height) in enumerate(dataset.sizes.tolist())
    ]
    image_indices = dataset.get_image_indices()
    columns = (image_indices, dataset.categories, dataset.boxes, dataset.areas, dataset.crowd)
    annotations = [
        {
            "id": item_id,
            "image_id": images[image_index]["id"],
            "category_id": dataset.category_ids[category],
            "bbox": box,
            "area": area,
            "iscrowd": int(crowd),
        }
        for item_id, (image_index, category, box, area, crowd) in enumerate(
            zip(*(c.tolist() for c in columns)), start=1
        )
    ]
    # A subset may lack the images whose sizes determined the dataset's EXIF default.
    usually_upright = all(finding.kind != "exif-assumed-as-stored" for finding in dataset.findings)
    document = {
        "info": {"description": f"Images from {dataset.path.name}", "usually_upright": usually_upright},
        "licenses": [],
        "images": images,
        "annotations": annotations,
        "categories": [{"id": id_, "name": name} for id_, name in zip(dataset.category_ids, dataset.category_names)],
    }
    with atomic_write(path) as file:
        file.write(json.dumps(document).encode())
