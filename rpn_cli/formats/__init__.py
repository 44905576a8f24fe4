"""Proposal files: one module per format, behind `reading.read_proposals` and `writing.write_proposals`."""

# Each is a module of this package, with `_` for `-`, that defines `FORMAT`: see base.py.
# `rpn --help` lists them, so this file must not import NumPy.
FORMATS = ("coco", "npz", "detectron2", "mmdet", "coco-dataset", "yolo")
