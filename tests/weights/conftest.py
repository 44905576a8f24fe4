import pytest

from rpn_cli.weights.model import Model
from rpn_cli.weights.model_file import write_model
from tests.support import create_random_network, create_small_recipe


@pytest.fixture
def save_model(tmp_path):
    """Writes a small model with these settings."""

    def save(name="fpn", categories=(), **settings):
        path = tmp_path / "native.safetensors"
        write_model(Model(create_random_network(create_small_recipe(name, **settings)), categories=categories), path)
        return path

    return save
