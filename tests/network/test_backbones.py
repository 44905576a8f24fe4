"""timm's backbones, by its tiny models with random weights."""

from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import _create_vision_transformer

from rpn_cli.backends import CpuBackend, PortableBackend
from rpn_cli.errors import RpnError
from rpn_cli.network.backbones import build_backbone
from rpn_cli.network.layers import ConvNorm
from rpn_cli.recipe import timm_models
from rpn_cli.recipe.groups import describe_backbone
from rpn_cli.recipe.timm_models import get_feature_indices
from rpn_cli.weights.model import MODEL_HEADER_KEY, Model, build_network_from_state_dict, create_network
from rpn_cli.weights.model_file import read_model, write_model
from rpn_cli.weights.tensor_file import read_tensors, write_tensors
from tests.support import CPU, create_small_recipe

DINOV2 = "vit_test_patch14_dinov2"
# Layer norms; plain batch norms; ones that hold an activation; ones before their convolution; channels last.
STAGED = ["test_convnext", "test_resnet", "test_efficientnet", "test_preactivated", "test_mambaout"]


@timm.models.register_model
def vit_test_patch14_dinov2(pretrained=False, **options):
    tiny = {"patch_size": 14, "embed_dim": 24, "depth": 4, "num_heads": 2, "init_values": 0.5, "img_size": 56}
    return _create_vision_transformer(DINOV2, pretrained, **tiny | options)


@timm.models.register_model
def test_preactivated(pretrained=False, **options):
    return timm.create_model(
        "resnetv2_18",
        pretrained,
        layers=[1, 1, 1, 1],
        channels=(8, 16, 24, 32),
        stem_chs=8,
        **options,
    )


@timm.models.register_model
def test_dropping(pretrained=False, **options):
    return timm.create_model("test_convnext", drop_path_rate=0.9, **options)


@timm.models.register_model
def tiny_davit(pretrained=False, **options):
    """It reads a convolution's kernel size."""
    sizes = {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 24, 32), "num_heads": (1, 1, 1, 1)}
    return timm.create_model("davit_tiny", **sizes | options)


test_preactivated.__test__ = test_dropping.__test__ = False


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def create_state_dict(name):
    """Weights as timm saves them, with no layer that does nothing."""
    state = timm.create_model(name).state_dict()
    for key, tensor in state.items():
        if tensor.ndim == 1:
            tensor.normal_(std=0.1) if key.endswith(("bias", "mean")) else tensor.uniform_(0.5, 1)
    return state


def create_backbone(name, **settings):
    backbone = build_backbone(create_small_recipe(backbone=name, **settings))
    if settings.get("weights") != "none":
        backbone.load_pretrained(create_state_dict(name))
    return backbone


@pytest.mark.parametrize("name", STAGED)
def test_the_feature_maps_match_timm(name):
    state, images = create_state_dict(name), torch.randn(2, 3, 64, 96)
    source = {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": dict(state)}}
    reference_output = timm.create_model(
        name, features_only=True, out_indices=get_feature_indices(name), **source
    ).eval()(images)
    backbone = build_backbone(create_small_recipe(backbone=name))
    backbone.load_pretrained(state)
    for actual, feature_map in zip(backbone.train()(images), reference_output, strict=True):
        feature_map = feature_map if name == "test_mambaout" else feature_map.movedim(1, 3)
        torch.testing.assert_close(
            actual.movedim(1, 3), F.layer_norm(feature_map, feature_map.shape[-1:]), atol=1e-4, rtol=1e-4
        )


def test_dinov2s_third_map_is_its_block_on_the_shrunk_image():
    state, images = create_state_dict(DINOV2), torch.randn(1, 3, 64, 96)
    reference_output, backbone = (
        timm.create_model(DINOV2, dynamic_img_size=True),
        build_backbone(create_small_recipe(backbone=DINOV2)),
    )
    reference_output.load_state_dict(state)
    backbone.load_pretrained(state)
    [feature_map] = reference_output.forward_intermediates(F.interpolate(images, (56, 84), mode="bilinear"), [2])[1]
    torch.testing.assert_close(backbone(images)[2].movedim(1, 3), F.layer_norm(feature_map.movedim(1, 3), [24]))
    assert not any(weight.requires_grad for weight in backbone.model.parameters())


@pytest.mark.parametrize("settings", [{}, {"weights": "none"}, {"features": "c4"}], ids=str)
@pytest.mark.parametrize("name", [*STAGED, "test_dropping", DINOV2])
def test_in_training_an_image_has_the_described_maps_alone_or_in_a_batch_and_they_need_every_weight(name, settings):
    recipe, backbone = create_small_recipe(backbone=name, **settings), create_backbone(name, **settings).train()
    images, description = torch.randn(2, 3, 32, 96), recipe.backbone_description
    feature_maps = backbone(images)
    shapes = [(2, width, 32 // stride, 96 // stride) for width, stride in zip(description.widths, description.strides)]
    assert [feature_map.shape for feature_map in feature_maps] == shapes[: recipe.feature_map_count]
    torch.testing.assert_close(
        [feature_map[:1] for feature_map in feature_maps], backbone(images[:1]), atol=1e-3, rtol=0
    )
    trained = [weight for weight in backbone.parameters() if weight.requires_grad]
    torch.autograd.grad(sum(feature_map.sum() for feature_map in feature_maps), trained)
    assert recipe.pretrained or len(trained) == len(list(backbone.parameters()))


def test_the_stem_and_the_first_stage_are_frozen_and_batch_norms_are_folded():
    model = create_backbone("test_convnext").model
    trained = {name.split(".")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {"stages_1", "stages_2", "stages_3"}
    convolutions = [layer for layer in create_backbone("test_resnet").modules() if isinstance(layer, torch.nn.Conv2d)]
    assert all(isinstance(layer, ConvNorm) for layer in convolutions)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("name", ["test_convnext", "tiny_davit", DINOV2])
def test_the_cpus_backend_gives_the_reference_maps_and_gradients(name, dtype, tolerance):
    backbone, backend, images = create_backbone(name), CpuBackend(CPU, dtype), torch.randn(2, 3, 96, 128)
    weights = [weight for weight in backbone.parameters() if weight.requires_grad]

    def compute_outputs(training, inference, backend):
        with backend.autocast():
            feature_maps = torch.cat([feature_map.flatten() for feature_map in training(images)]).float()
            with torch.no_grad():
                fixed = torch.cat([feature_map.flatten() for feature_map in inference(images)])
        gradients = torch.autograd.grad(feature_maps, weights, torch.arange(len(feature_maps)).sin())
        return feature_maps, fixed, torch.cat([gradient.flatten() for gradient in gradients])

    expected = compute_outputs(backbone, backbone, CpuBackend(CPU))
    for actual, reference in zip(
        compute_outputs(backend.optimize_for_training(backbone), backend.optimize_for_inference(backbone), backend),
        expected,
    ):
        assert (actual - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize("weights", ["imagenet", "none"])
@pytest.mark.parametrize("name", [*STAGED, DINOV2])
def test_a_network_built_from_its_tensors_is_the_same(name, weights):
    original, images = create_network(create_small_recipe(backbone=name, weights=weights)), torch.randn(1, 3, 64, 96)
    loaded = build_network_from_state_dict(original.recipe, original.state_dict())
    torch.testing.assert_close(loaded(images), original(images), atol=0, rtol=0)
    assert [weight.requires_grad for weight in loaded.parameters()] == [
        weight.requires_grad for weight in original.parameters()
    ]


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", DINOV2])
def test_it_compiles_as_one_graph(name):
    torch.compiler.reset()
    clone, images = PortableBackend(CPU).optimize_for_training(create_backbone(name)), torch.randn(1, 3, 64, 96)
    torch.testing.assert_close(torch.compile(clone, backend="eager", fullgraph=True)(images), clone(images))


def test_weights_with_a_layer_too_few_or_too_many_are_rejected():
    backbone, state = create_backbone("test_convnext"), create_state_dict("test_convnext")
    backbone.load_pretrained({key: tensor for key, tensor in state.items() if not key.startswith("head.fc")})
    with pytest.raises(KeyError):
        backbone.load_pretrained(state | {"stages.2.blocks.9.gamma": torch.ones(3)})
    del state["stages.2.blocks.0.norm.bias"]
    with pytest.raises(KeyError):
        backbone.load_pretrained(state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("convnext-tiny", "Did you mean convnext_tiny?"),
        ("convnext_tiny.fb_in22", "Did you mean convnext_tiny.fb_in22k?"),
        ("", "any name from timm"),
        ("swin_tiny_patch4_window7_224", "only images of 224 x 224"),
        ("test_vit", "only images of"),
        ("efficientvit_b0.", "no weights tagged"),
        ("xcit_nano_12_p16_224", "cannot be the `backbone`"),
        ("legacy_xception", "does not cover the image"),
        ("lambda_resnet26t", "3D convolutions"),
        ("timm/convnext_tiny.fb_in22k", "as `weights`"),
    ],
)
def test_what_does_not_fit_is_rejected(name, message):
    with pytest.raises(RpnError) as raised:
        build_backbone(replace(create_small_recipe(), backbone=name))
    assert message in str(raised.value)


def test_timm_still_exposes_its_checkpoint_converters():
    """`convert_to_timm_keys` finds them by this undocumented name."""
    assert callable(timm.models.convnext.checkpoint_filter_fn)
    assert callable(timm.models.vision_transformer.checkpoint_filter_fn)


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", DINOV2])
def test_a_model_file_is_rebuilt_without_timms_pretrained_configs(name, tmp_path, monkeypatch):
    original, images = create_network(create_small_recipe(backbone=name)), torch.randn(1, 3, 64, 96)
    expected, description = original(images), original.recipe.backbone_description
    write_model(Model(original), tmp_path / "model.safetensors")
    describe_backbone.cache_clear()
    for module in (timm, timm.models._builder):
        monkeypatch.setattr(module, "get_pretrained_cfg", None)
    loaded = read_model(tmp_path / "model.safetensors").network
    torch.testing.assert_close(loaded(images), expected, atol=0, rtol=0)
    assert replace(loaded.recipe, size=96).backbone_description == description
    assert replace(loaded.recipe, backbone="resnet18").backbone_description.family == "resnet"


@pytest.mark.parametrize("name", ["convnext_nano", "vit_small_patch14_reg4_dinov2"])
def test_a_description_gives_the_shapes_of_timms_own_config(name):
    with torch.device("meta"):
        actual = timm_models.create_timm_model(describe_backbone(name), device="meta")
    expected = timm_models.create_meta_model(name)
    assert [weight.shape for weight in actual.parameters()] == [weight.shape for weight in expected.parameters()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"family": "custom"}, "newer release"),
        ({"family": "resnet"}, "newer release"),
        ({"architecture": "hf-hub:someone/model"}, "has no architecture"),
        ({"strides": [0, 8, 16, 32]}, "invalid backbone description"),
        ({"widths": [8]}, "invalid backbone description"),
        ({"feature_indices": [7, 8, 9, 10]}, "corrupt"),
    ],
)
def test_an_unusable_backbone_description_is_rejected(changes, message, tmp_path):
    write_model(Model(create_network(create_small_recipe(backbone="test_convnext"))), path := tmp_path / "model")
    tensors, header = read_tensors(path, MODEL_HEADER_KEY)
    header["backbone"] |= changes
    header["recipe"]["backbone"] = header["backbone"]["architecture"]
    write_tensors(path, MODEL_HEADER_KEY, tensors, header)
    with pytest.raises(RpnError, match=message):
        read_model(path)
