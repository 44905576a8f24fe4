"""Random weights for any framework's ResNet and RPN, with finite activations and outputs that differ."""

import torch
from torch import nn

_OUTPUT_LAYERS = ("deltas", "rpn_reg", "rpn_cls")  # MMDetection ranks by score, so large logits would tie


def randomise_weights(model: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.dim() > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
            tensor /= 10 if tensor.shape[1] == 3 or any(layer_name in name for layer_name in _OUTPUT_LAYERS) else 1
        elif name.endswith(("weight", "scale", "running_var")):
            tensor.uniform_(0.7, 1.0)
        else:
            tensor.normal_(std=0.1)
    return model
