"""The stored threshold and `top_k` under changed inference settings."""

import numpy as np
import pytest
from PIL import Image

import rpn_cli
from rpn_cli.geometry.proposal_filter import ProposalFilter
from rpn_cli.recipe import RECIPES
from rpn_cli.recipe.loading import find_recipe, format_toml
from rpn_cli.recipe.overrides import apply_user_settings
from rpn_cli.weights.model import Model
from rpn_cli.weights.model_file import write_model
from tests.support import create_random_network, create_small_recipe, get_error_line

IMAGE = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    recipe = create_small_recipe("refine", top_k=10, refine_top_k=20, top_k_per_level=8)
    write_model(Model(create_random_network(recipe), best_f1=ProposalFilter(0.001, 0.5)), path)
    return path


@pytest.fixture(scope="module")
def model(model_path):
    return rpn_cli.load(model_path, device="cpu")


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "size": 96,
        "long_side": 1,
        "tile": 64,
        "top_k_per_level": 9,
        "nms_iou": 0.5,
        "soft_nms": False,
        "refine_top_k": 30,
        "refine_passes": 1,
    }.items(),
)
def test_the_stored_threshold_requires_its_settings(key, value, model):
    changed = model.with_settings({key: value})
    with pytest.raises(rpn_cli.RpnError, match=f"fitted with {key}={getattr(model.recipe, key)}, not {key}={value}"):
        changed(IMAGE, min_score="auto")
    assert changed.with_settings({key: getattr(model.recipe, key)}).create_filter("auto", None, None).min_score == 0.001


def test_the_stored_threshold_allows_any_precision_and_a_top_k_within_the_limits(model):
    assert model.with_settings({"precision": "auto", "top_k": 5, "size": 64}).create_filter("auto", None, 20).nms == 0.5
    with pytest.raises(rpn_cli.RpnError, match="not refine_top_k=30, which `top_k=30` requires"):
        model(IMAGE, min_score="auto", top_k=30)


def test_export_rejects_the_stored_threshold_at_another_size(model_path, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    options = "--size 96 --min-score auto --model", model_path, "--out", tmp_path / "a.json"
    assert "size=64, not size=96" in get_error_line("export-proposals", tmp_path / "a.png", *options)


def test_convert_drops_the_threshold_only_under_other_settings(model_path, tmp_path, caplog):
    for settings, expected in ({"top_k": 5}, ProposalFilter(0.001, 0.5)), ({"size": 96}, None):
        rpn_cli.convert(model_path, out=tmp_path / "a.safetensors", **settings)
        assert rpn_cli.load(tmp_path / "a.safetensors").model.best_f1 == expected
        assert ("no stored threshold" in caplog.text) == (expected is None)


def test_the_top_k_setting_gives_the_boxes_of_the_top_k_argument(model, model_path):
    expected = model(IMAGE, top_k=100).boxes
    assert len(expected) > 40  # above both stored limits
    for changed in (rpn_cli.load(model_path, device="cpu", top_k=100), model.with_settings({"top_k": "100"})):
        assert changed(IMAGE).boxes.equal(expected)


def test_top_k_never_overrides_an_explicit_limit(model):
    with pytest.raises(rpn_cli.RpnError, match="top_k=100 is capped by refine_top_k=20"):
        model.with_settings({"top_k": 100, "refine_top_k": 20})


def test_a_capped_top_k_is_an_error_in_training_settings_and_recipe_files(tmp_path):
    recipe = RECIPES["refine"][0]
    with pytest.raises(rpn_cli.RpnError, match="capped by refine_top_k=1500"):
        apply_user_settings(recipe, {"top_k": 3000})
    assert apply_user_settings(recipe, {"top_k": 3000, "refine_top_k": 3000}).top_k == 3000
    (path := tmp_path / "recipe.toml").write_text(format_toml(recipe).replace("\ntop_k = 1000", "\ntop_k = 3000"))
    with pytest.raises(rpn_cli.RpnError, match="capped by refine_top_k=1500"):
        find_recipe(path)
    assert find_recipe(path, allow_unused=True).top_k == 3000  # as a resumed run reads it
