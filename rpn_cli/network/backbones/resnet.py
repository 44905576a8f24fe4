"""torchvision's ResNets."""

from functools import partial
from itertools import pairwise

import torchvision
from torch import Tensor, nn

from rpn_cli.network.backbones.base import Backbone
from rpn_cli.network.backbones.norms import fold_batch_norm
from rpn_cli.network.layers import ConvNorm
from rpn_cli.recipe import Recipe


class ResNet(Backbone):
    """Pretrained, its batch norms, stem and first stages are frozen. From scratch it uses GroupNorm."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        norm = nn.BatchNorm2d if recipe.pretrained else partial(nn.GroupNorm, 32)
        resnet = torchvision.models.get_model(recipe.backbone_description.architecture, norm_layer=norm, num_classes=1)
        self.conv1, self.bn1, self.maxpool = resnet.conv1, resnet.bn1, resnet.maxpool
        self.stages = [f"layer{index + 1}" for index in range(recipe.feature_map_count)]
        for name in self.stages:
            self.add_module(name, getattr(resnet, name))
            if recipe.stride_in_1x1:
                first = getattr(resnet, name)[0]
                first.conv1.stride, first.conv2.stride = first.conv2.stride, first.conv1.stride

        self.norm_after: dict[str, str] = {}  # a convolution's name -> its batch norm's, in torchvision's ResNet
        for (conv_name, conv), (norm_name, following) in pairwise(list(self.named_modules())):
            if isinstance(conv, nn.Conv2d) and isinstance(following, nn.BatchNorm2d):
                self.set_submodule(conv_name, ConvNorm(conv))
                self.set_submodule(norm_name, nn.Identity())
                self.norm_after[conv_name] = norm_name
        for name in ("conv1", *self.stages[: recipe.frozen_stages]) if recipe.pretrained else ():
            self.get_submodule(name).requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        # ReLU and max pooling commute, and this order applies ReLU to a quarter of the cells.
        feature_maps = [self.maxpool(self.bn1(self.conv1(images))).relu()]
        for name in self.stages:
            feature_maps.append(self.get_submodule(name)(feature_maps[-1]))
        return feature_maps[1:]

    def load_pretrained(self, state: dict[str, Tensor], eps: float = 1e-5) -> None:
        """`state` has torchvision's keys, and its batch norms used `eps`."""
        # A shallower ResNet's keys are a subset of a deeper one's, so `load_state_dict` would accept these.
        blocks = len(list(self.get_submodule("layer3").children()))
        if f"layer3.{blocks}.conv1.weight" in state:
            raise KeyError("the weights are those of a deeper ResNet")
        folded: dict[str, Tensor] = {}
        for conv, norm in self.norm_after.items():
            scale, shift = fold_batch_norm(state, norm, eps)
            folded |= {f"{conv}.weight": state[f"{conv}.weight"], f"{conv}.scale": scale, f"{conv}.shift": shift}
        self.load_state_dict(folded)
