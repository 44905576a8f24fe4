"""The backbone interface. Static properties, such as widths and pixel statistics, are in `BackboneDescription`."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from rpn_cli.recipe import Recipe


class Backbone(nn.Module, ABC):
    """Constructed with random weights, and with `requires_grad` already set."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the required feature maps `[B, C, H, W]`, finest first. Images must not interact."""

    @abstractmethod
    def load_pretrained(self, state: dict[str, Tensor]) -> None:
        """Load `state`, which has its publisher's keys. Raises `KeyError` or `RuntimeError` on a mismatch."""
