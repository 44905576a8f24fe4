import pytest
import torch

from rpn_cli.data.load import load_dataset
from rpn_cli.recipe import Recipe
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.training.data_loader import BatchDataset
from rpn_cli.training.solver import create_optimizer
from tests.support import create_small_recipe, create_step_runner


def test_sgd_follows_its_formula_after_a_skipped_first_step():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(4, 3, 3, 3).contiguous(memory_format=torch.channels_last))
    sgd, scaler = (
        create_optimizer(Recipe(optimizer="sgd", lr=0.1), {"w": weight}, torch.float32),
        torch.amp.GradScaler("cpu"),
    )
    expected, velocity = weight.detach().clone(), 0
    for gradient in (torch.full_like(weight, torch.inf), *torch.randn(3, *weight.shape)):
        scaler.scale((weight * gradient).sum()).backward()
        scaler.step(sgd)
        scaler.update()
        sgd.zero_grad()
        if gradient.isfinite().all():
            velocity = 0.9 * velocity + gradient + 0.05 * expected
            expected -= 0.1 * velocity
    torch.testing.assert_close(weight.detach(), expected)


@pytest.mark.parametrize("shape", [(32, 8, 3, 3), (96, 40)])
def test_muon_equals_torchs_on_new_matrices_and_adamw_elsewhere_and_skips_an_overflow(shape):
    torch.manual_seed(0)
    shapes = {"head.weight": shape, "head.bias": (32,), "backbone.weight": (32, 32)}
    parameters = {name: torch.nn.Parameter(torch.randn(size)) for name, size in shapes.items()}
    initial = [weight.detach().clone() for weight in parameters.values()]
    matrix, *others = reference_parameters = [
        torch.nn.Parameter(w.clone()) for w in (initial[0].flatten(1), *initial[1:])
    ]
    options, scaler = {"lr": 0.01, "weight_decay": 0.05}, torch.amp.GradScaler("cpu")
    muon = create_optimizer(Recipe(optimizer="muon", **options), parameters, torch.float32)
    references = [
        torch.optim.Muon([matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(others, betas=(0.9, 0.99), **options),
    ]
    for overflow in (True, False, True, False, False):
        gradients = [torch.randn(size) * (torch.inf if overflow else 1) for size in shapes.values()]
        scaler.scale(
            sum((weight * gradient).sum() for weight, gradient in zip(parameters.values(), gradients))
        ).backward()
        scaler.unscale_(muon)
        scaler.step(muon)
        scaler.update()
        muon.zero_grad()
        for weight, gradient in zip(reference_parameters, gradients):
            weight.grad = gradient.view(weight.shape)
        for reference in () if overflow else references:
            reference.step()
    for weight, reference, start, tolerance in zip(
        parameters.values(), reference_parameters, initial, (0.05, 1e-4, 1e-4)
    ):  # torch's is bfloat16
        assert (weight.flatten() - reference.flatten()).norm() < tolerance * (weight - start).norm()


def test_backbone_lr_scales_the_update_and_the_gradient_is_clipped(shapes):
    recipe = create_small_recipe(optimizer="sgd", lr=1.0, steps=2, weight_decay=0.0, backbone_lr=0.25, clip_norm=0.1)
    step_runner = create_step_runner(recipe)
    before = {name: weight.detach().clone() for name, weight in step_runner.parameters.items()}
    norm = step_runner.run_step(BatchDataset(recipe, *load_dataset(shapes), None, DistributedContext())[1], 1)[-1]
    updates = [
        (before[name] - w) / (0.25 if name.startswith("backbone.") else 1) for name, w in step_runner.parameters.items()
    ]
    assert norm > 0.2 and torch.nn.utils.get_total_norm(updates).item() == pytest.approx(0.1, rel=1e-3)
