import json

import numpy as np
import pytest
from PIL import Image

from rpn_cli.data.check import check_dataset
from rpn_cli.data.load import load_dataset


class CocoDataset:
    """A COCO dataset of noise images, 80x60 by default."""

    def __init__(self, directory):
        self.directory, self.path = directory, directory / "labels.json"
        self.images, self.annotations = [], []
        self.categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]

    def build_image(self, size=(80, 60), seed=0):
        return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))

    def save_image(self, name, source_image=None, orientation=None, **options):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if orientation:
            options["exif"] = Image.Exif()
            options["exif"][274] = orientation
        (source_image or self.build_image()).save(path, **options)
        return path

    def declare_image(self, name, **fields):
        self.images.append({"id": len(self.images) + 1, "file_name": name, "width": 80, "height": 60} | fields)

    def add_image(self, name, source_image=None, **fields):
        self.declare_image(name, **fields)
        return self.save_image(name, source_image)

    def add_box(self, bbox, **fields):
        record = {"id": len(self.annotations) + 1, "image_id": 1, "category_id": 1, "bbox": bbox}
        self.annotations.append(record | fields)

    def write_annotations(self, encoding="utf-8"):
        document = {"images": self.images, "annotations": self.annotations, "categories": self.categories}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(document, ensure_ascii=False), encoding)
        return self.path

    def load(self, *arguments, **options):
        return load_dataset(self.write_annotations(), *arguments, **options)

    def load_files(self, *arguments):
        return self.load(*arguments)[1]

    def check(self, *arguments, **options):
        return check_dataset(self.write_annotations(), *arguments, **options)

    def get_findings(self, **options):
        return {finding.kind: finding for finding in self.check(**options).findings}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return CocoDataset((tmp_path / "project").resolve())
