from dataclasses import replace

import pytest

from rpn_cli.errors import RpnError
from rpn_cli.recipe import RECIPES, Recipe
from rpn_cli.recipe.loading import find_recipe, format_toml
from rpn_cli.recipe.overrides import apply_settings, apply_user_settings
from tests.support import run_rpn


@pytest.mark.parametrize("name", RECIPES)
def test_a_printed_recipe_reads_back(name, tmp_path):
    text = run_rpn("recipe", name).stdout
    (tmp_path / "recipe.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert find_recipe(str(tmp_path / "recipe.toml")) == RECIPES[name][0]
    assert name in run_rpn("recipe").stdout


def test_overrides_are_typed():
    pairs = ["anchor_ratios=[0.25, 1]", "flip=false", "lr=1e-3", "size=320", "features=c4"]
    recipe = apply_settings(Recipe(), dict(pair.split("=") for pair in pairs), "test")
    assert recipe == Recipe(anchor_ratios=(0.25, 1.0), flip=False, lr=0.001, size=320, features="c4")


@pytest.mark.parametrize(
    ("key", "text", "value"), [("lr", ".001", 0.001), ("anchor_ratios", ".5,1", (0.5, 1)), ("pixel_mean", "[]", ())]
)
def test_a_value_may_be_written_as_in_python(key, text, value):
    assert getattr(apply_settings(Recipe(), {key: text}), key) == value


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["anchor_size=3"], "Did you mean anchor_sizes"),
        (["size=big"], "'big' for size"),
        (["lr=nan"], "for lr"),
        (["lr=fast"], "'fast' for lr"),
        ([f"seed={2**64}"], "seed must be below"),
        (["nms_iou=1.5"], "for nms_iou"),
        (["backbone=resnet5O"], "Did you mean resnet50"),
        (["anchor_ratios=1,-2"], "for anchor_ratios"),
        (["anchor_sizes=32,64"], "multiple of 5"),
        (["head_kernel=2"], "head_kernel must be odd"),
        (["negative_iou=0.9"], "negative_iou"),
        (["epochs=2", "steps=3"], "not both"),
        (["head=yolo"], "classic, refine"),
    ],
)
def test_a_bad_setting_is_named(pairs, message):
    with pytest.raises(RpnError, match=message):
        apply_settings(Recipe(), dict(pair.split("=") for pair in pairs), "test")


@pytest.mark.parametrize(
    ("text", "message"),
    [("sise = 3", "sise"), ("size = ", "not TOML"), ("flip = [1]", "for flip"), ("", "no settings")],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(RpnError, match=rf"mine\.toml.*{message}"):
        find_recipe(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("images", "batch", "steps"),
    [(8, 2, 1000), (200, 2, 1200), (400, 4, 1200), (1600, 16, 1200), (118_287, 16, 88_716)],
)
def test_defaults_suit_the_dataset(images, batch, steps):
    recipe = Recipe().resolve_defaults(images)
    assert (recipe.batch_size, recipe.steps, recipe.lr) == (batch, steps, 2e-4)
    assert find_recipe("detectron2").resolve_defaults(images).lr == 0.02 * batch / 16


def test_epochs_replace_the_steps_of_a_saved_recipe():
    assert apply_settings(Recipe(steps=7, batch_size=4), {"epochs": 3}, "test").resolve_defaults(10).steps == 9


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fpn", {"refine_passes": 5}),
        ("refine", {"positive_iou": 0.5}),
        ("refine", {"box_loss_beta": 0}),
        ("single-level", {"pyramid_width": 64}),
        ("fpn", {"size": 320, "tile": 512}),
        ("refine", {"frozen_stages": 3, "backbone": "hrnet_w18_small"}),
        ("refine", {"backbone_lr": 0.5, "frozen_stages": 4}),
        ("single-level", {"backbone_lr": 0.5, "frozen_stages": 3}),
    ],
)
def test_a_change_that_has_no_effect_is_rejected(name, settings):
    with pytest.raises(RpnError, match=f"{next(iter(settings))} has no effect"):
        apply_user_settings(RECIPES[name][0], settings)


def test_only_a_generated_file_may_hold_an_unused_one(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(run_rpn("recipe fpn").stdout.replace("refine_passes = 3", "refine_passes = 5"))
    assert find_recipe(path).head == "classic"
    path.write_text("refine_passes = 5")
    with pytest.raises(RpnError, match="refine_passes has no effect while head is classic"):
        find_recipe(path)
    path.write_text("version = 1\nrefine_passes = 5")
    assert find_recipe(path) == Recipe(refine_passes=5)


def test_a_generated_file_without_a_version_may_hold_an_unused_setting(tmp_path):
    expected = replace(RECIPES["refine"][0], weights="none")  # frozen_stages and backbone_lr are unused
    text = format_toml(expected)
    assert "\nversion = 1\n" in text
    (tmp_path / "old.toml").write_text(text.replace("\nversion = 1\n", "\n").replace("\nseed = 0\n", "\n"))
    assert find_recipe(tmp_path / "old.toml") == expected


@pytest.mark.parametrize(
    ("version", "message"), [("2", "newer release"), ("0", "bad value"), ("true", "bad value"), ("'1'", "bad value")]
)
def test_an_unknown_version_is_rejected(version, message, tmp_path):
    (tmp_path / "recipe.toml").write_text(f"version = {version}\nsize = 64")
    with pytest.raises(RpnError, match=message):
        find_recipe(tmp_path / "recipe.toml")
