"""The options for selecting and reading data, common to the commands and the API."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

BOX_FORMATS = ("xywh", "corners", "centres", "normalised", "normalised-corners", "normalised-centres")
CROWD_MEANINGS = ("regions", "objects")
UNLABELLED_POLICIES = ("skip", "background")
FORMAT_NAMES = {
    "yolo": "YOLO",
    "coco": "COCO",
    "voc": "Pascal VOC",
    "labelme": "LabelMe",
    "cvat": "CVAT",
    "label-studio": "Label Studio",
}
LABEL_FORMATS = (*FORMAT_NAMES, "none")
OPTION_CHOICES = {
    "box_format": BOX_FORMATS,
    "crowds": CROWD_MEANINGS,
    "label_format": LABEL_FORMATS,
    "unlabelled": UNLABELLED_POLICIES,
}


class ReadingOptions(TypedDict, total=False):
    split: str | None  # a split name; None is all of the data
    categories: str | Sequence[str]  # keep only these categories' boxes, but all images
    limit: int | None  # keep the first images
    rescale_boxes: bool  # scale the boxes of images that were resized after labelling
    skip_missing: bool  # exclude labels whose image is missing
    unlabelled: str | None  # exclude the images without a label file, or read them as background
    label_format: str | None  # which labels to read from a directory that holds several kinds
    box_format: str | None  # overrides the label format's box convention
    crowds: str | None  # what COCO's `iscrowd` marks


class DataOptions(ReadingOptions, total=False):
    images: Path | None  # the directory of the images
