"""`Recipe`: the settings of all groups under flat names, and the values derived from several groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from rpn_cli.recipe import groups
from rpn_cli.recipe.groups import MAX_PROPOSALS, METHOD_SETTINGS

DEFAULT_MAX_DETECTIONS = (100, 300, 1000)  # the default proposal counts at which recall is reported


@dataclass(frozen=True)
class Recipe(
    groups.NetworkSettings,
    groups.ViewSettings,
    groups.AnchorSettings,
    groups.ClassicSettings,
    groups.RefineSettings,
    groups.SelectionSettings,
    groups.TrainingSettings,
):
    def iterate_errors(self) -> Iterator[str]:
        yield from super().iterate_errors()
        if self.head not in METHOD_SETTINGS:
            yield f"head is one of {', '.join(METHOD_SETTINGS)}, not {self.head!r}"
        elif METHOD_SETTINGS[self.head].needs_pyramid and self.features != "pyramid":
            yield f'the {self.head} head needs features = "pyramid"'
        if len(self.anchor_sizes) % len(self.strides):
            yield f"anchor_sizes needs a multiple of {len(self.strides)} values, as many for each level"
        elif any(list(sizes) != sorted(sizes) for sizes in (*self.level_sizes, *zip(*self.level_sizes))):
            yield "anchor_sizes must not decrease within a level, or from one level to the next"
        if self.stride_in_1x1 and not self.has_bottlenecks:
            yield "stride_in_1x1 is for resnet50 and deeper ResNets"
        if self.negative_iou > self.positive_iou and "positive_iou" not in self.get_unused_settings():
            yield "negative_iou must not be above positive_iou"

    def get_unused_settings(self) -> dict[str, str]:
        others = [group for head, group in METHOD_SETTINGS.items() if head != self.head]
        unused = {key: f"head is {self.head}" for group in others for key in list_keys(group)}
        return super().get_unused_settings() | unused | self._get_unused_backbone_settings()

    def _get_unused_backbone_settings(self) -> dict[str, str]:
        if not self.pretrained or self.backbone_description.is_frozen:
            return dict.fromkeys(("backbone_lr", "frozen_stages"), "no pretrained weight is trained")
        if self.backbone_description.has_parallel_branches:
            return {"frozen_stages": f"backbone is {self.backbone}, whose finest feature map depends on every stage"}
        return {"backbone_lr": "every stage is frozen"} if self.frozen_stages >= self.feature_map_count else {}

    @property
    def has_bottlenecks(self) -> bool:
        return self.backbone_description.family == "resnet" and self.backbone_description.widths[0] == 256

    @property
    def level_sizes(self) -> list[tuple[float, ...]]:
        """The anchor sizes of each level."""
        count = len(self.anchor_sizes) // len(self.strides)
        return [self.anchor_sizes[start : start + count] for start in range(0, len(self.anchor_sizes), count)]

    @property
    def anchors_per_cell(self) -> int:
        return len(self.anchor_sizes) // len(self.strides) * len(self.anchor_ratios)

    def get_proposal_limits(self) -> dict[str, int]:
        """Map each setting that caps an image's proposal count to that cap."""
        if self.tile:  # the other limits apply per view
            return {"top_k": self.top_k}
        method_limits = {key: getattr(self, key) for key in METHOD_SETTINGS[self.head].limits}
        return {"top_k": self.top_k, "top_k_per_level": self.top_k_per_level * len(self.strides), **method_limits}

    def get_limits_for(self, proposals: int) -> dict[str, Any]:
        """Return the overrides that allow `proposals` proposals per image."""
        count = min(proposals, MAX_PROPOSALS)
        return {key: count for key, limit in self.get_proposal_limits().items() if limit < count}

    @property
    def _teacher_fraction(self) -> float:
        return 0.0 if "teacher_share" in self.get_unused_settings() else self.teacher_share

    @property
    def teacher_steps(self) -> int:
        """The number of initial steps of a resolved recipe that train the teacher. Excludes the last step."""
        return min(round(self.steps * self._teacher_fraction), max(0, self.steps - 1))

    @property
    def max_pseudo_labels(self) -> int:
        """The maximum per image."""
        return math.ceil(3 * self.pseudo_labels) if self._teacher_fraction else 0

    def get_teacher_recipe(self) -> "Recipe":
        """Return the teacher's recipe: no scale jitter, more copy-paste augmentation and lower background weights."""
        augmented = replace(self, min_scale=1.0, max_scale=1.0, pasted_objects=3 * self.pasted_objects)
        return replace(augmented, background_weights=self.teacher_background_weights)

    def get_steps_per_epoch(self, images: int) -> int:
        return math.ceil(images / self.batch_size)

    def resolve_defaults(self, images: int) -> "Recipe":
        """Return a copy with `batch_size`, `steps` and `lr` computed for a dataset of `images` images."""
        batch = self.batch_size or next((size for size in (16, 8, 4) if images >= 100 * size), 2)
        epoch = replace(self, batch_size=batch).get_steps_per_epoch(images)
        student_steps = self.epochs * epoch or max(12 * epoch, 1000)
        steps = self.steps or round(student_steps / (1 - self._teacher_fraction))
        lr = self.lr or {"adamw": 2e-4, "muon": 1e-3, "sgd": 0.02 * batch / 16}[self.optimizer]
        return replace(self, batch_size=batch, epochs=0, steps=steps, lr=lr)


def list_keys(group: type[groups.SettingsGroup]) -> tuple[str, ...]:
    return tuple(field.name for field in fields(group))


# The settings that can be overridden on a trained model.
INFERENCE_SETTINGS = (
    "size", "long_side", "tile", *list_keys(groups.SelectionSettings), "refine_top_k", "refine_passes", "precision",
)  # fmt: skip
# The settings that belong to one run, and that fine-tuning therefore does not inherit.
RUN_SETTINGS = ("lr", "epochs", "steps", "batch_size", "seed")
