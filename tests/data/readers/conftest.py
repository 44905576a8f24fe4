import io
import json
from urllib.parse import quote

import pytest
from PIL import Image

from rpn_cli.data.load import load_dataset

BOX = (10, 20, 30, 15)  # x, y, width, height


class DatasetDirectory:
    """A dataset directory. By default, images are 80x60 and have one cat at `BOX`."""

    def __init__(self, directory):
        self.directory, self.image_count = directory, 0

    def write_text(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def write_image(self, name, size=(80, 60), **options):
        self.image_count += 1
        content = io.BytesIO()
        Image.new("L", size, self.image_count).save(
            content, "JPEG" if name.lower().endswith("jpg") else "PNG", **options
        )
        return self.write_text(name, content.getvalue())

    def write_yolo(self, name, boxes=(BOX,), size=(80, 60)):
        width, height = size
        rows = [f"0 {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n" for x, y, w, h in boxes]
        return self.write_text(name, "".join(rows))

    def write_voc(self, name, boxes=(BOX,), size=(80, 60), filename="stale.jpg", extra="", first=1):
        objects = "".join(
            f"<object><name>cat</name>{extra}<bndbox><xmin>{x + first}</xmin><ymin>{y + first}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for x, y, w, h in boxes
        )
        declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
        return self.write_text(name, f"<annotation><filename>{filename}</filename>{declared}{objects}</annotation>")

    def write_labelme(self, name, boxes=(BOX,), size=(80, 60), image="stale.jpg", shapes=()):
        drawn = [
            {"label": "cat", "points": [[x + w, y], [x, y + h]], "group_id": None, "shape_type": "rectangle"}
            for x, y, w, h in boxes
        ]
        document = {"shapes": [*drawn, *shapes], "imagePath": image, "imageWidth": size[0], "imageHeight": size[1]}
        return self.write_text(name, json.dumps(document))

    def write_coco(self, name, names, first_id=0, boxes=None, size=(80, 60), categories=((1, "cat"),)):
        boxes = boxes or [[BOX]] * len(names)
        images = [
            {"id": item_id, "file_name": file, "width": size[0], "height": size[1]}
            for item_id, file in enumerate(names, first_id)
        ]
        annotations = [
            {"image_id": item_id, "category_id": categories[-1][0], "bbox": box}
            for item_id, image_boxes in enumerate(boxes, first_id)
            for box in image_boxes
        ]
        listed = [{"id": item_id, "name": title} for item_id, title in categories]
        return self.write_text(name, json.dumps({"images": images, "annotations": annotations, "categories": listed}))

    def write_cvat(self, name, boxes_by_image):
        def format_image(image_id, file_name):
            boxes = boxes_by_image[file_name]
            shapes = (f'<box label="cat" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>' for x, y, w, h in boxes)
            return f'<image id="{image_id}" name="{file_name}" width="80" height="60">{"".join(shapes)}</image>'

        images = "".join(format_image(*item) for item in enumerate(boxes_by_image))
        return self.write_text(name, f"<annotations><version>1.1</version>{images}</annotations>")

    def write_label_studio(self, name, boxes_by_image):
        def build_region(x, y, w, h):
            value = {"x": x / 0.8, "y": y / 0.6, "width": w / 0.8, "height": h / 0.6, "rectanglelabels": ["cat"]}
            return {"type": "rectanglelabels", "original_width": 80, "original_height": 60, "value": value}

        tasks = [
            {
                "data": {"image": f"/data/upload/1/0a1b2c3d-{quote(file_name)}"},
                "annotations": [{"result": [build_region(*box) for box in boxes]}],
            }
            for file_name, boxes in boxes_by_image.items()
        ]
        return self.write_text(name, json.dumps(tasks))

    def write_files(self, files):
        """Each file's content follows from its name, unless a dictionary gives it."""
        for item in files:
            for name, content in item.items() if isinstance(item, dict) else dict.fromkeys(item.split()).items():
                if isinstance(content, list):
                    self.write_coco(name, content)
                elif content is not None:
                    self.write_text(name, content)
                else:
                    writers = {"txt": self.write_yolo, "xml": self.write_voc, "json": self.write_labelme}
                    writers.get(name.rpartition(".")[2].lower(), self.write_image)(name)

    def load(self, name="", **options):
        return load_dataset(self.directory / name, **options)[0]

    def list_images(self, name="", **options):
        """The image files that are read."""
        files = load_dataset(self.directory / name, **options)[1]
        return [files.get_path(index).relative_to(self.directory).as_posix() for index in range(len(files))]


@pytest.fixture
def disk(tmp_path):
    return DatasetDirectory((tmp_path / "set").resolve())
