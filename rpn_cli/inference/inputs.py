"""From decoded images, `[H, W, 3]` uint8, to the network's inputs. Sizes are (width, height).

Images are transferred as bytes and at their smaller size: the loader downsamples, and the device upsamples.
"""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rpn_cli.geometry.anchors import get_anchor_grid
from rpn_cli.geometry.views import View
from rpn_cli.network.network import NetworkInputs
from rpn_cli.recipe import Recipe
from rpn_cli.runtime.device import upload_tensors

Size = tuple[int, int]


def crop_view(image: np.ndarray, view: View) -> Tensor:
    """The view's window: already at the view's size if that is the smaller, and otherwise not copied."""
    left, top, right, bottom = view.window
    window = torch.from_numpy(image[top:bottom, left:right])
    return _resize_image(window, view.size) if view.size[0] < right - left else window


def build_network_inputs(
    recipe: Recipe, windows: Sequence[Tensor], sizes: Sequence[Size], padded_size: Size, device: torch.device
) -> NetworkInputs:
    """The images are float32 and channels last: each window resized, normalised, and padded with zeros."""
    backbone = recipe.backbone_description
    mean, std = _get_constant_tensor(backbone.pixel_mean, device), _get_constant_tensor(backbone.pixel_std, device)
    size_pairs, *windows = upload_tensors([torch.tensor(sizes, dtype=torch.float32), *windows], device)
    images = torch.zeros(len(windows), padded_size[1], padded_size[0], 3, dtype=torch.float32, device=device)
    for slot, window, (width, height) in zip(images, windows, sizes):
        slot[:height, :width].copy_(_resize_image(window, (width, height))).sub_(mean).div_(std)
    return NetworkInputs(images.permute(0, 3, 1, 2), size_pairs, get_level_anchors(recipe, padded_size, device))


@lru_cache(maxsize=32)
def get_level_anchors(recipe: Recipe, padded_size: Size, device: torch.device) -> tuple[Tensor, ...]:
    """Each level's anchors, as `[N, 4]` float32."""
    grid = get_anchor_grid(recipe, padded_size)
    boxes = torch.from_numpy(grid.get_boxes(np.arange(len(grid)))).float().to(device)
    return boxes.split(np.diff(grid.starts).tolist())


def _resize_image(image: Tensor, size: Size) -> Tensor:
    """Bilinear and antialiased, like Pillow. Only the CPU has a uint8 kernel."""
    if image.shape[:2] == size[::-1]:
        return image
    planes = (image if image.is_cpu else image.float())[None].permute(0, 3, 1, 2)
    is_downsampling = size[0] < image.shape[1]
    return F.interpolate(planes, size[::-1], mode="bilinear", antialias=is_downsampling)[0].permute(1, 2, 0)


@cache
def _get_constant_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
