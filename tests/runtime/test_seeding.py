from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn

import rpn_cli
from rpn_cli.methods import get_method
from rpn_cli.recipe.timm_models import create_meta_model
from rpn_cli.runtime.seeding import use_local_generator
from rpn_cli.weights.model import create_network
from tests.support import create_small_recipe

INITIALIZERS = (
    "uniform_ normal_ trunc_normal_ xavier_uniform_ xavier_normal_ kaiming_uniform_ kaiming_normal_ orthogonal_"
)


@pytest.mark.parametrize("name", INITIALIZERS.split())
def test_an_initializer_samples_as_after_manual_seed(name):
    torch.manual_seed(3)
    expected = getattr(nn.init, name)(torch.empty(5, 7)), torch.randn(3)
    state = torch.get_rng_state()
    with use_local_generator(3):
        actual = getattr(nn.init, name)(torch.empty(5, 7)), torch.randn(3)
        assert torch.get_rng_state().equal(state)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_concurrent_builds_give_the_weights_of_manual_seed():
    backbones = "resnet18", "test_convnext", "test_efficientnet", "test_mambaout"
    recipes = [
        create_small_recipe("refine", backbone=name, weights="none", seed=seed) for seed, name in enumerate(backbones)
    ]
    with ThreadPoolExecutor(len(recipes)) as pool:
        networks = list(pool.map(create_network, recipes))
    for recipe, network in zip(recipes, networks):
        torch.manual_seed(recipe.seed)
        expected = get_method(recipe).network(recipe).state_dict()
        torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


def test_train_and_load_do_not_disturb_another_threads_samples(shapes, tmp_path):
    def train_and_load():
        settings = {"backbone": "test_efficientnet", "weights": "none", "size": 32, "pyramid_width": 16, "steps": 1}
        rpn_cli.load(rpn_cli.train(shapes, out=tmp_path, device="cpu", workers=0, **settings), device="cpu")

    torch.manual_seed(1)
    reference = torch.Generator().manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(train_and_load)
        while wait([future], timeout=0.002).not_done:
            assert torch.randint(2**62, ()) == torch.randint(2**62, (), generator=reference)
    future.result()
    assert torch.get_rng_state().equal(reference.get_state())


def test_a_meta_model_does_not_sample():
    state = torch.get_rng_state()
    create_meta_model("efficientnet_b0", features_only=True)
    assert torch.get_rng_state().equal(state)
