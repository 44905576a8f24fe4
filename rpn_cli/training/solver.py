"""Optimizers and the learning rate schedule. All are fused, so that float16's overflow check needs no host sync.

Each parameter group has an `lr_factor`, by which `StepRunner` multiplies the scheduled learning rate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from rpn_cli.recipe import Recipe

_MOMENTUM = 0.9
_MIN_MUON_DIMENSION = 32  # narrower weights, such as those of the output layers, use AdamW
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # the coefficients of Jordan et al., 2024
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_UPDATE_RMS = 0.2  # the root mean square of AdamW's updates, which Muon's are scaled to (Liu et al., 2025)
_DECAY_MILESTONES = (2 / 3, 8 / 9)
_WARMUP_START_FACTOR = 1e-3


def create_optimizer(recipe: Recipe, parameters: dict[str, nn.Parameter], dtype: torch.dtype) -> torch.optim.Optimizer:
    """`dtype` is the network's compute dtype."""
    backbone_lr = 1.0 if "backbone_lr" in recipe.get_unused_settings() else recipe.backbone_lr
    weights_by_group = defaultdict(list)
    for name, weight in parameters.items():
        in_backbone = name.startswith("backbone.")
        is_matrix = weight.dim() > 1 and min(weight.flatten(1).shape) >= _MIN_MUON_DIMENSION
        factor = backbone_lr if in_backbone else 1.0
        orthogonal = recipe.optimizer == "muon" and is_matrix and not in_backbone
        weights_by_group[factor, orthogonal].append(weight)
    groups = [
        {"params": weights, "lr_factor": factor, "orthogonal": orthogonal}
        for (factor, orthogonal), weights in weights_by_group.items()
    ]
    options: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "muon":
        return Muon(groups, dtype if dtype == torch.bfloat16 else torch.float32, **options)
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, **options)
    sgd = torch.optim.SGD(groups, momentum=_MOMENTUM, **options)
    # SGD would leave its lazily created buffers uninitialized when the loss scaler skips the first step.
    for weight in parameters.values():
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


class Muon(torch.optim.AdamW):
    """Updates `orthogonal` parameter groups by their orthogonalized momentum, and the others by AdamW.

    `torch.optim.Muon` rejects convolution weights, and always computes in bfloat16, which is slow where emulated.
    The gradients must be unscaled.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **options: Any) -> None:
        super().__init__(groups, betas=(_MOMENTUM, 0.99), **options)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        overflow = getattr(self, "found_inf", None)  # set by the loss scaler
        for group in self.param_groups:
            for weight in group["params"] if group["orthogonal"] else ():
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                momentum = state["momentum_buffer"].lerp(weight.grad, 1 - _MOMENTUM)
                direction = self._compute_direction(weight.grad.lerp(momentum, _MOMENTUM))  # Nesterov momentum
                updated = weight * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction
                for old, new in ((state["momentum_buffer"], momentum), (weight, updated)):
                    old.copy_(new if overflow is None else new.where(overflow == 0, old))
                weight.grad = None  # so that AdamW skips it
        super().step()

    def _compute_direction(self, update: Tensor) -> Tensor:
        matrix = orthogonalize_matrix(update.flatten(1).to(self.dtype))
        return matrix.reshape(update.shape).float() * (_ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration: keep the singular vectors of `matrix`, and map its singular values to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


def compute_learning_rate(recipe: Recipe, step: int) -> float:
    """Linear warm-up, then `recipe.schedule`. `step` is 1-based. The teacher's steps have a separate schedule."""
    if step <= recipe.teacher_steps:
        elapsed_steps, total_steps = step - 1, recipe.teacher_steps
    else:
        elapsed_steps, total_steps = step - 1 - recipe.teacher_steps, recipe.steps - recipe.teacher_steps
    warmup_steps = min(recipe.warmup_steps, total_steps // 10)
    warmup_factor = (
        _WARMUP_START_FACTOR + (1 - _WARMUP_START_FACTOR) * elapsed_steps / warmup_steps
        if elapsed_steps < warmup_steps
        else 1.0
    )
    if recipe.schedule == "linear":
        decay = min(1.0, (total_steps - elapsed_steps) / (total_steps - warmup_steps))
    else:
        decay = 0.1 ** sum(elapsed_steps >= milestone * total_steps for milestone in _DECAY_MILESTONES)
    return recipe.lr * warmup_factor * decay
