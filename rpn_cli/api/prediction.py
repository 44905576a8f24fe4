"""The result of a loaded model for one image."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rpn_cli.api.images import AnyImage, ImageSource
from rpn_cli.api.options import CountOrZero, validate_argument
from rpn_cli.errors import RpnError
from rpn_cli.geometry.boxes import xywh_to_xyxy
from rpn_cli.proposals import Proposals
from rpn_cli.report.visualization import draw_boxes


class _BoxesAndScores(NamedTuple):
    boxes: Tensor  # [N, 4] float32: x1, y1, x2, y2 in pixels of the EXIF-transposed image
    scores: Tensor  # [N] float32, in 0..1


class Prediction(_BoxesAndScores):
    """An image's `Proposals` as (boxes, scores) CPU tensors, best first, with a reference to the source image."""

    _image: ImageSource | None = None

    @classmethod
    def from_proposals(cls, proposals: Proposals, source: ImageSource) -> "Prediction":
        boxes, scores = (torch.from_numpy(array).float() for array in (xywh_to_xyxy(proposals.boxes), proposals.scores))
        return cls(boxes, scores)._attach_source(source)

    def _attach_source(self, source: ImageSource | None) -> "Prediction":
        self._image = source
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Prediction, tuple(self)

    @property
    def path(self) -> Path | None:
        """The image's file, if it came from one."""
        return self._image.path if self._image else None

    def top(self, count: int) -> "Prediction":
        count = validate_argument("count", count, CountOrZero)
        return Prediction(self.boxes[:count], self.scores[:count])._attach_source(self._image)

    def draw(self, image: AnyImage | None = None) -> Image.Image:
        """The image with every box and its score on it."""
        return draw_boxes(self._read_pixels(image), self.boxes.numpy(), self.scores.numpy())

    def crops(self, image: AnyImage | None = None) -> list[Image.Image]:
        """Return the crop of each box, rounded outwards to integer coordinates."""
        full_image = Image.fromarray(self._read_pixels(image))
        return [
            full_image.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
            for left, top, right, bottom in self.boxes.tolist()
        ]

    def _read_pixels(self, image: AnyImage | None) -> np.ndarray:
        source = self._image if image is None else ImageSource(image, self._image.value_range if self._image else None)
        if source is None:
            raise RpnError("This Prediction has no source image. Pass `image`.")
        return source.read()
