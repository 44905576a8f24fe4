"""Proposal evaluation: recall by the `coco` and `detectron` definitions, AP and the best F1."""
