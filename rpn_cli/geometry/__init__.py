"""Boxes, anchors and training targets, in NumPy."""
