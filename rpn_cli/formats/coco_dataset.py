"""A full COCO file whose annotations are the proposals, for labelling tools such as CVAT. coco.py reads it."""

import os
from collections.abc import Iterable, Iterator
from itertools import count, repeat
from typing import BinaryIO

import msgspec

from rpn_cli.errors import RpnError
from rpn_cli.formats.base import ExportImages, FileFormat, validate_unique_keys
from rpn_cli.formats.coco import Box, encode_json, iterate_boxes, write_json_list
from rpn_cli.proposals import NO_PROPOSALS, Proposals


class _Annotation(msgspec.Struct, gc=False):
    image_id: int
    bbox: Box
    score: float
    area: float
    id: int
    category_id: int = 1
    iscrowd: int = 0
    segmentation: tuple[()] = ()


def write_file(file: BinaryIO, images: ExportImages, proposals: Iterable[Proposals]) -> None:
    dataset = images.dataset
    if not dataset.sizes.all():
        raise RpnError(f"The coco-dataset format needs every image's size, and {dataset.path} lacks some.")
    names = list(dict.fromkeys(dataset.file_names.tolist()))
    stems = [os.path.splitext(name)[0] for name in names]  # noqa: PTH122 (Path would normalize the name)
    validate_unique_keys(stems, names, "CVAT, which reads coco-dataset files, identifies an image without its suffix")
    # CVAT accepts only integer ids. If there are others, all images are renumbered and `source_id` keeps the original.
    has_integer_ids, records = dataset.id_is_number.all(), []
    for index, name in enumerate(dataset.file_names.tolist()):
        image_id, (width, height) = dataset.get_image_id(index), images.transpose_upright(index, NO_PROPOSALS)[1]
        ids = {"id": image_id} if has_integer_ids else {"id": index + 1, "source_id": image_id}
        records.append({**ids, "file_name": name, "width": width, "height": height, **images.get_exif_note(index)})
    category_name = dataset.category_names[0] if len(dataset.category_names) == 1 else "object"
    head = {
        "info": {"description": "Object proposals", "contributor": "rpn-cli"},
        "licenses": [],
        "categories": [{"id": 1, "name": category_name, "supercategory": ""}],
        "images": records,
    }

    def generate_annotations() -> Iterator[list[_Annotation]]:
        ids = count(1)
        for index, stored in enumerate(proposals):
            image, image_id = images.transpose_upright(index, stored)[0], repeat(records[index]["id"])
            scores, areas = image.scores.tolist(), (image.boxes[:, 2] * image.boxes[:, 3]).tolist()
            yield list(map(_Annotation, image_id, iterate_boxes(image), scores, areas, ids))

    file.write(bytes(encode_json(head))[:-1] + b',\n"annotations":')
    write_json_list(file, generate_annotations())
    file.write(b"}")


FORMAT = FileFormat(write_file, needs_checksum=True, applies_exif=True)
