"""The groups of settings. The text beside each setting is its comment in `rpn recipe`, and its default is `fpn`'s."""

from collections.abc import Iterator
from dataclasses import InitVar, dataclass, replace
from functools import cache
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from rpn_cli.errors import RpnError
from rpn_cli.recipe.backbones import RESNETS, BackboneDescription

MAX_PROPOSALS = 30_000

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**31)]
BoxCount = Annotated[int, Meta(ge=1, le=MAX_PROPOSALS)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e30)]
PerChannel = Annotated[tuple[Annotated[float, Meta(ge=0, le=255)], ...], Meta(max_length=3)]
StageWeights = Annotated[tuple[Fraction, ...], Meta(min_length=2, max_length=2)]
PositiveFloats = Annotated[tuple[Annotated[float, Meta(gt=0, le=1e5)], ...], Meta(min_length=1, max_length=50)]


@cache
def describe_backbone(name: str) -> BackboneDescription:
    """`name` is one of `RESNETS`, or timm's name of a model, with or without the tag of its weights."""
    if name in RESNETS:
        return RESNETS[name]
    from rpn_cli.recipe.timm_models import describe_timm_model  # slow to import

    description = describe_timm_model(name)
    return replace(description, family="resnet") if description.architecture in RESNETS else description


@dataclass(frozen=True)
class SettingsGroup:
    """A recipe inherits every group, so each override here must also call `super()`."""

    def __post_init__(self) -> None:
        for error in self.iterate_errors():
            raise RpnError(f"Bad setting: {error}.")

    def iterate_errors(self) -> Iterator[str]:
        """Yield a message for each violated constraint, other than types and ranges."""
        yield from ()

    def get_unused_settings(self) -> dict[str, str]:
        """Map each setting that has no effect, given the other values, to the reason."""
        return {}


@dataclass(frozen=True)
class NetworkSettings(SettingsGroup):
    """The network"""

    backbone: Annotated[str, "resnet18, 34, 50, 101 or 152, or a name from timm"] = "resnet50"
    weights: Annotated[str, 'Initial backbone weights: "imagenet", a hub name, a file, or "none"'] = "imagenet"
    frozen_stages: Annotated[int, Meta(ge=1, le=4), "Initial backbone stages whose pretrained weights are frozen"] = 1
    pixel_mean: Annotated[PerChannel, "Mean of red, green and blue, from 0 to 255; [] is what the weights expect"] = ()
    pixel_std: Annotated[PerChannel, "Their standard deviation; [] is what the weights expect"] = ()
    features: Annotated[Literal["pyramid", "c4", "c5"], 'The head reads the "pyramid", or "c4" or "c5" alone'] = (
        "pyramid"
    )
    pyramid_width: Annotated[int, Meta(ge=1, le=4096), "Channels of the pyramid"] = 256
    output_convs: Annotated[bool, "A 3x3 convolution on each level of the pyramid"] = True
    head: Annotated[str, 'The method: "classic", or "refine" with scores that predict IoU and a second stage'] = (
        "classic"
    )
    head_width: Annotated[int, Meta(ge=0, le=4096), "Channels of the head; 0 is as many as it reads"] = 0
    head_kernel: Annotated[int, Meta(ge=1, le=9), "Kernel size of the head's convolution; odd"] = 3
    stride_in_1x1: Annotated[bool, "A bottleneck ResNet strides in its first 1x1 convolution, as Caffe's did"] = False
    # The description from a model file. It is not a setting: `replace` keeps it, and `asdict` and `==` ignore it.
    stored_backbone: InitVar[BackboneDescription | None] = None

    def __post_init__(self, stored_backbone: BackboneDescription | None) -> None:
        is_current = stored_backbone and stored_backbone.architecture == self.backbone.partition(".")[0]
        object.__setattr__(self, "stored_backbone", stored_backbone if is_current else None)
        super().__post_init__()

    def iterate_errors(self) -> Iterator[str]:
        yield from super().iterate_errors()
        if self.head_kernel % 2 == 0:
            yield "head_kernel must be odd"
        if {len(self.pixel_mean), len(self.pixel_std)} - {0, 3} or 0 in self.pixel_std:
            yield "pixel_mean and pixel_std need three values each, and pixel_std none that is 0"

    def get_unused_settings(self) -> dict[str, str]:
        pyramid_keys = () if self.features == "pyramid" else ("pyramid_width", "output_convs")
        return super().get_unused_settings() | dict.fromkeys(
            pyramid_keys, f"features is {self.features}, so there is no pyramid"
        )

    @property
    def backbone_description(self) -> BackboneDescription:
        base = self.stored_backbone or describe_backbone(self.backbone)  # type: ignore[attr-defined]
        return replace(base, pixel_mean=self.pixel_mean or base.pixel_mean, pixel_std=self.pixel_std or base.pixel_std)

    @property
    def pretrained(self) -> bool:
        return self.weights != "none"

    @property
    def feature_map_count(self) -> int:
        """The number of feature maps that the backbone must compute."""
        return 3 if self.features == "c4" else 4

    @property
    def strides(self) -> tuple[int, ...]:
        """Pixels per cell on each level that the head reads."""
        strides = self.backbone_description.strides[: self.feature_map_count]
        return (*strides, 2 * strides[-1]) if self.features == "pyramid" else strides[-1:]


@dataclass(frozen=True)
class ViewSettings(SettingsGroup):
    """Resizing, tiling and augmentation"""

    size: Annotated[int, Meta(ge=32, le=8192), "Shorter side of an image"] = 800
    long_side: Annotated[float, Meta(ge=1, le=100), "The longer side is capped at this many times `size`"] = 1333 / 800
    tile: Annotated[int, Meta(ge=0, le=8192), "Side of the tiles, cut at native resolution; 0 resizes to `size`"] = 0
    min_scale: Annotated[Fraction, "Training resizes each image by a random factor from this"] = 1.0
    max_scale: Annotated[
        float, Meta(ge=1, le=4), "... up to this; an enlarged image is cropped to its unscaled size"
    ] = 1.0
    flip: Annotated[bool, "Training flips half of the images horizontally"] = True
    vertical_flip: Annotated[bool, "... and flips half of them vertically, for aerial and microscope images"] = False
    quarter_turns: Annotated[bool, "... and rotates each by 0, 90, 180 or 270 degrees, likewise"] = False
    pasted_objects: Annotated[int, Meta(ge=0, le=100), "... and pastes this many synthetic objects into each"] = 0

    def iterate_errors(self) -> Iterator[str]:
        yield from super().iterate_errors()
        if 0 < self.tile < 64:
            yield "tile must be 0 or at least 64"

    def get_unused_settings(self) -> dict[str, str]:
        reason = f"tile is {self.tile}, and tiles are cut at native resolution"
        return super().get_unused_settings() | ({"size": reason, "long_side": reason} if self.tile else {})


@dataclass(frozen=True)
class AnchorSettings(SettingsGroup):
    """Anchors and their sampling"""

    anchor_sizes: Annotated[PositiveFloats, "Square roots of the anchors' areas, shared evenly among the levels"] = (
        32.0, 64.0, 128.0, 256.0, 512.0,
    )  # fmt: skip
    anchor_ratios: Annotated[PositiveFloats, "Height / width of the anchors"] = (0.5, 1.0, 2.0)
    torchvision_anchors: Annotated[bool, "Round anchors and strides as torchvision's checkpoints expect"] = False
    maskrcnn_anchors: Annotated[bool, "Round anchors as maskrcnn-benchmark's checkpoints expect"] = False
    anchor_offset: Annotated[float, Meta(ge=0, le=1), "Where in its cell an anchor is centred; 0.5 is the middle"] = 0.0
    negative_iou: Annotated[Fraction, "An anchor is negative below this IoU"] = 0.3
    ignore_crowds: Annotated[bool, "An anchor more than half inside a crowd region is never negative"] = True
    ignore_border: Annotated[bool, "An anchor that crosses the image's border is not trained"] = False
    samples: Annotated[Count, "Anchors in the loss, per image"] = 256
    positive_fraction: Annotated[Fraction, "The maximum fraction of those that is positive"] = 0.5

    def iterate_errors(self) -> Iterator[str]:
        yield from super().iterate_errors()
        if self.torchvision_anchors and self.maskrcnn_anchors:
            yield "torchvision_anchors and maskrcnn_anchors exclude each other"


@dataclass(frozen=True)
class SelectionSettings(SettingsGroup):
    """Proposal selection"""

    top_k_per_level: Annotated[BoxCount, "Boxes that enter NMS, per level"] = 1000
    nms_iou: Annotated[Fraction, "NMS drops a box that overlaps a better one by more than this"] = 0.7
    soft_nms: Annotated[bool, "After NMS, lower the score of a box that overlaps a better one by more than 0.5"] = False
    top_k: Annotated[BoxCount, "Proposals kept, per image"] = 1000


@dataclass(frozen=True)
class TrainingSettings(SettingsGroup):
    """The optimiser and the run"""

    optimizer: Annotated[
        Literal["adamw", "sgd", "muon"], '"adamw", "sgd" with momentum 0.9, or "muon" with AdamW for the backbone'
    ] = "adamw"
    lr: Annotated[
        NonNegativeFloat, "Peak learning rate; 0 is 2e-4 for AdamW, 1e-3 for Muon, and 0.02 x batch / 16 for SGD"
    ] = 0.0
    backbone_lr: Annotated[Fraction, "Learning rate of a pretrained backbone, as a fraction of `lr`"] = 1.0
    schedule: Annotated[
        Literal["steps", "linear"], 'The learning rate decays in two "steps", at 2/3 and 8/9, or "linear" to 0'
    ] = "steps"
    clip_norm: Annotated[NonNegativeFloat, "A gradient with a larger norm is scaled down to this; 0 is no limit"] = 0.0
    weight_decay: Annotated[NonNegativeFloat, "Weight decay"] = 0.05
    warmup_steps: Annotated[CountOrZero, "Steps of linear warm-up, but at most a tenth of the run"] = 500
    epochs: Annotated[CountOrZero, "Length of the run; 0 is 12 epochs, but at least 1,000 steps"] = 0
    steps: Annotated[CountOrZero, "Length of the run in steps; 0 follows `epochs`"] = 0
    batch_size: Annotated[
        int, Meta(ge=0, le=65536), "Images per step in all; 0 is 16, halved down to 2 until an epoch has 100 steps"
    ] = 0
    seed: Annotated[int, Meta(ge=0), "Seed of all random sampling"] = 0
    precision: Annotated[Literal["auto", "float32"], '"auto" is mixed where the hardware has it; or "float32"'] = "auto"

    def iterate_errors(self) -> Iterator[str]:
        yield from super().iterate_errors()
        if self.seed >= 2**64:
            yield "seed must be below 2^64"


@dataclass(frozen=True)
class MethodSettings(SettingsGroup):
    """The settings that only one method reads."""

    needs_pyramid: ClassVar[bool] = False
    limits: ClassVar[tuple[str, ...]] = ()  # the group's settings that cap a view's proposal count


@dataclass(frozen=True)
class ClassicSettings(MethodSettings):
    """Only for the classic head"""

    positive_iou: Annotated[Fraction, "An anchor is positive from this IoU, or as a box's best"] = 0.7
    box_loss_beta: Annotated[NonNegativeFloat, "Where the smooth L1 loss becomes linear; 0 is plain L1"] = 1 / 9


@dataclass(frozen=True)
class RefineSettings(MethodSettings):
    """Only for the refine head"""

    needs_pyramid: ClassVar[bool] = True
    limits: ClassVar[tuple[str, ...]] = ("refine_top_k",)

    top_down_convs: Annotated[bool, "A residual 3x3 convolution on each level, before it is added to the next"] = False
    background_weights: Annotated[StageWeights, "Of boxes far from any label, in each stage's score loss"] = (1.0, 1.0)
    teacher_share: Annotated[
        float, Meta(ge=0, le=0.9), "Self-training: this fraction of the steps, on top of `epochs`, trains a teacher"
    ] = 0.0
    teacher_background_weights: Annotated[StageWeights, "The teacher's `background_weights`"] = (0.2, 0.3)
    pseudo_labels: Annotated[float, Meta(gt=0, le=100), "Boxes that the teacher then adds to an average image"] = 4.0
    refine_top_k: Annotated[BoxCount, "Boxes that enter the second stage"] = 1500
    refine_passes: Annotated[int, Meta(ge=1, le=10), "Refinement iterations of the second stage"] = 3
    score_power: Annotated[Fraction, "Scores are raised to this; 2/3 makes them a mean of both stages'"] = 1.0

    def get_unused_settings(self) -> dict[str, str]:
        teacher_keys = () if self.teacher_share else ("teacher_background_weights", "pseudo_labels")
        return super().get_unused_settings() | dict.fromkeys(teacher_keys, "teacher_share is 0")


METHOD_SETTINGS: dict[str, type[MethodSettings]] = {"classic": ClassicSettings, "refine": RefineSettings}
