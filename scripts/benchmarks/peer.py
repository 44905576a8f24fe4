"""torchvision's RPN as one would ordinarily train and run it. Each variant is a set of words from its name."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
from torchvision.transforms.functional import pil_to_tensor

from rpn_cli.recipe import Recipe
from rpn_cli.runtime.device import resolve_compute_dtype

Example = tuple[Tensor, Tensor]  # a uint8 image, and its xyxy boxes
Precision = Literal["auto", "float32"]


def list_variants(device: str, precision: Precision) -> list[str]:
    rpn_dtype = resolve_compute_dtype(Recipe(precision=precision), torch.device(device))
    name = "torchvision" if rpn_dtype == torch.float32 else "torchvision autocast"
    return [f"{name} channels-last", f"{name} channels-last compiled" if device == "cuda" else name]


def _build_resnet_fpn(backbone: str, weights: Path) -> nn.Module:
    fpn = resnet_fpn_backbone(backbone_name=backbone, weights=None)
    fpn.body.load_state_dict(torch.load(weights), strict=False)
    return fpn


class _ConvNextFpn(nn.Module):
    """timm's, under torchvision's pyramid. Its stem and first stage are frozen, as a ResNet's are."""

    out_channels = 256

    def __init__(self, backbone: str, _weights: Path) -> None:
        import timm

        super().__init__()
        body: Any = timm.create_model(backbone, features_only=True)
        self.body = body
        self.fpn = FeaturePyramidNetwork(body.feature_info.channels(), self.out_channels, LastLevelMaxPool())
        for name, weight in self.body.named_parameters():
            weight.requires_grad_(not name.startswith(("stem", "stages_0")))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn({str(level): feature_map for level, feature_map in enumerate(self.body(images))})


class Peer:
    def __init__(self, variant: str, backbone: str, weights: Path, size: int, device: str) -> None:
        fpn: Any = (_ConvNextFpn if backbone.startswith("convnext") else _build_resnet_fpn)(backbone, weights)
        model = FasterRCNN(fpn, 2, min_size=size, max_size=round(size * 1333 / 800))
        self.device, self.transform = torch.device(device), model.transform
        self.layout = torch.channels_last if "channels-last" in variant else torch.contiguous_format
        self.autocast = torch.autocast(device, torch.bfloat16, enabled="autocast" in variant)
        self.network = nn.ModuleList([model.backbone, model.rpn]).to(self.device).to(memory_format=self.layout)
        if "compiled" in variant:
            fpn.body.compile()
        trained = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 2e-5, weight_decay=0.05, fused=True)

    def step(self, batch: Sequence[Example]) -> None:
        self.network.train()
        sum(self._forward(batch)[1].values()).backward()  # type: ignore[union-attr]
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def propose(self, batch: Sequence[Example]) -> list[Tensor]:
        self.network.eval()
        return [boxes.cpu() for boxes in self._forward(batch)[0]]

    def _forward(self, batch: Sequence[Example]) -> tuple[list[Tensor], dict[str, Tensor]]:
        inputs = [image.to(self.device, non_blocking=True) / 255 for image, _ in batch]
        labels = [{"boxes": boxes.to(self.device, non_blocking=True)} for _, boxes in batch]
        images, labels = self.transform(inputs, labels)
        backbone, rpn = self.network
        with self.autocast:
            return rpn(images, backbone(images.tensors.contiguous(memory_format=self.layout)), labels)


class PeerDataset(torch.utils.data.Dataset[Example]):
    def __init__(self, paths: Sequence[Path], boxes: Sequence[Tensor]) -> None:
        self.paths, self.boxes = paths, boxes

    def __getitem__(self, index: int) -> Example:
        return pil_to_tensor(Image.open(self.paths[index]).convert("RGB")), self.boxes[index]

    def load_batches(self, indices: list[list[int]], workers: int, device: str) -> Iterator[list[Example]]:
        yield from torch.utils.data.DataLoader(
            self,
            batch_sampler=indices,
            collate_fn=list,
            num_workers=workers,
            pin_memory=device == "cuda",
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,  # as rpn's loader does
        )
