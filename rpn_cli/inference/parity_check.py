"""Compare the proposals of a converted model with those of its network."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw

from rpn_cli.geometry.boxes import compute_iou, xywh_to_xyxy
from rpn_cli.inference.engine import NetworkEngine
from rpn_cli.inference.proposer import Proposer
from rpn_cli.network.network import Network
from rpn_cli.recipe import Recipe
from rpn_cli.weights.model import Model, Propose

COMPARED_BOX_COUNT, MATCH_IOU = 100, 0.9
_ELLIPSE_COUNT = 60


def measure_agreement(network: Network, other: Propose) -> float:
    """Return the fraction of the top boxes of `network` that `other` reproduces on generated images."""
    reference = create_reference_runner(network)
    matches = np.concatenate(
        [match_top_boxes(reference(image), other(image)) for image in _generate_test_images(network.recipe)]
    )
    return float(matches.mean()) if len(matches) else 1.0


def match_top_boxes(reference_boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return a mask of the top `reference_boxes` that match one of the top `other_boxes`. Both are xyxy."""
    return (
        compute_iou(reference_boxes[:COMPARED_BOX_COUNT, None], other_boxes[:COMPARED_BOX_COUNT]).max(axis=1, initial=0)
        >= MATCH_IOU
    )


def create_reference_runner(network: Network) -> Propose:
    """Return a function that runs `network` through `Proposer`, on the CPU in float32."""
    float32_network = Model(network).with_recipe(replace(network.recipe, precision="float32")).network
    proposer = Proposer(NetworkEngine(float32_network, torch.device("cpu")), workers=0)

    def propose(image: np.ndarray) -> np.ndarray:
        [proposals] = proposer.stream([lambda: image])
        return xywh_to_xyxy(proposals.boxes)

    return propose


def _generate_test_images(recipe: Recipe) -> list[np.ndarray]:
    """Return a landscape image that is upscaled, and a portrait one that is downscaled. Both fit in one tile."""
    side = recipe.tile / 2.1 if recipe.tile else recipe.size
    return [
        _generate_test_image(round(side * width), round(side * height)) for width, height in ((1.1, 0.8), (1.7, 2.1))
    ]


def _generate_test_image(width: int, height: int) -> np.ndarray:
    """Draw random ellipses and add noise, which prevents tied scores."""
    rng, image = np.random.default_rng(0), Image.new("RGB", (width, height), "grey")
    for _ in range(_ELLIPSE_COUNT):
        center, wh = rng.random(2) * (width, height), rng.uniform(0.03, 0.3, 2) * (width, height)
        ImageDraw.Draw(image).ellipse([*center - wh / 2, *center + wh / 2], tuple(rng.integers(32, 224, 3)))
    return np.asarray(image) + rng.integers(32, size=(height, width, 3), dtype=np.uint8)
