"""A model on a device, as `rpn_cli.load` returns it."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from rpn_cli.api.images import AnyImage, ImageSource, list_stream_images
from rpn_cli.api.options import Count, Fraction, PathLike, validate_argument
from rpn_cli.api.prediction import Prediction
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.value_range import SaturationMonitor
from rpn_cli.errors import RpnError
from rpn_cli.geometry.proposal_filter import ProposalFilter
from rpn_cli.inference.dataset_inference import DatasetInference
from rpn_cli.inference.engine import NetworkEngine
from rpn_cli.inference.proposer import ImageReader, Proposer
from rpn_cli.recipe import Recipe
from rpn_cli.recipe.groups import MAX_PROPOSALS
from rpn_cli.recipe.overrides import SETTINGS, apply_settings, apply_user_settings, parse_setting, validate_top_k
from rpn_cli.recipe.settings import INFERENCE_SETTINGS
from rpn_cli.runtime.distributed import DistributedContext
from rpn_cli.weights.model import Model

MinScore = float | Literal["auto"] | None

# `top_k` only truncates the ranked proposals, and `precision` only changes rounding.
_THRESHOLD_SETTINGS = tuple(key for key in INFERENCE_SETTINGS if key not in ("top_k", "precision"))


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Call it with one image, or `stream` many."""

    model: Model
    path: Path  # the file that it came from
    device: torch.device
    batch_size: int | None = None
    workers: int | None = None
    stored_recipe: Recipe | None = None  # the file's recipe, if `with_settings` has changed it
    # The last result of `with_top_k`, so that calls with the same `top_k` optimize the network only once.
    _top_k_cache: dict[int, "Predictor"] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<{self.recipe.head} RPN on {self.recipe.backbone}, from {self.path}, on {self.device}>"

    @property
    def recipe(self) -> Recipe:
        return self.model.network.recipe

    @property
    def categories(self) -> tuple[str, ...]:
        return self.model.categories

    @property
    def value_range(self) -> tuple[int, int] | None:
        return self.model.value_range

    @cached_property
    def proposer(self) -> Proposer:
        return Proposer(NetworkEngine(self.model.network, self.device, self.batch_size), self.workers)

    def __call__(
        self, image: AnyImage, *, min_score: MinScore = None, nms: float | None = None, top_k: int | None = None
    ) -> Prediction:
        """`min_score="auto"` uses the threshold of the best validation F1, and its NMS unless `nms` is provided."""
        [prediction] = self.stream([image], min_score=min_score, nms=nms, top_k=top_k)
        return prediction

    def stream(
        self,
        images: Iterable[AnyImage] | PathLike,
        *,
        min_score: MinScore = None,
        nms: float | None = None,
        top_k: int | None = None,
    ) -> Iterator[Prediction]:
        """Yield a prediction for each image of an iterable or a directory, in order. Prefetches and batches images."""
        proposal_filter = self.create_filter(min_score, nms, top_k)
        return self.with_top_k(proposal_filter.top_k)._iterate_predictions(list_stream_images(images), proposal_filter)

    def _iterate_predictions(self, images: Iterable[AnyImage], proposal_filter: ProposalFilter) -> Iterator[Prediction]:
        pending: deque[ImageSource] = deque()
        monitor = SaturationMonitor()

        def iterate_readers() -> Iterator[ImageReader]:
            for image in images:
                pending.append(ImageSource(image, self.value_range, monitor))
                yield pending[-1].read

        for proposals in self.proposer.stream(iterate_readers()):
            yield Prediction.from_proposals(proposal_filter(proposals), pending.popleft().release_pixels())

    def create_dataset_inference(self, files: ImageFiles, distributed: DistributedContext) -> DatasetInference:
        return DatasetInference(self.proposer, files, self.value_range, distributed)

    def create_filter(self, min_score: MinScore, nms: float | None, top_k: int | None) -> ProposalFilter:
        nms, top_k = validate_argument("nms", nms, Fraction), validate_argument("top_k", top_k, Count)
        if not (isinstance(min_score, str) and min_score == "auto"):
            return ProposalFilter(validate_argument("min_score", min_score, Fraction) or 0.0, nms, top_k)
        if not (best_f1 := self.model.best_f1):
            raise RpnError(
                f'{self.path} holds no threshold for `min_score="auto"`. Validation stores one, so train with `val` or '
                "`val_fraction`. Or evaluate with `ap=True`, and pass the `min_score` and `nms` that it shows."
            )
        if mismatch := self.with_top_k(top_k).describe_threshold_mismatch():
            cause = "" if self.describe_threshold_mismatch() else f", which `top_k={top_k}` requires"
            raise RpnError(
                f'The threshold for `min_score="auto"` in {self.path} was fitted with {mismatch}{cause}. Evaluate '
                "these settings with `ap=True`, and pass the `min_score` and `nms` that it shows."
            )
        return ProposalFilter(best_f1.min_score, best_f1.nms if nms is None else nms, top_k)

    def describe_threshold_mismatch(self) -> str | None:
        """The settings that invalidate the stored threshold, as "size=64, not size=160". None if there are none."""
        recipes = self.stored_recipe or self.recipe, self.recipe
        keys = [key for key in _THRESHOLD_SETTINGS if getattr(recipes[0], key) != getattr(recipes[1], key)]
        stored, current = (" and ".join(f"{key}={getattr(recipe, key)}" for key in keys) for recipe in recipes)
        return f"{stored}, not {current}" if keys else None

    def with_settings(self, settings: Mapping[str, Any]) -> "Predictor":
        """A copy with other inference settings. `top_k` raises the limits that cap it, unless `settings` has them."""
        fixed_keys = [key for key in settings if key in SETTINGS and key not in INFERENCE_SETTINGS]
        if changed_keys := [
            key for key in fixed_keys if getattr(self.recipe, key) != parse_setting(key, settings[key])
        ]:
            raise RpnError(
                f"{changed_keys[0]} is fixed by training. A trained model takes {', '.join(INFERENCE_SETTINGS)}."
            )
        recipe = apply_user_settings(self.recipe, {key: value for key, value in settings.items() if key != "top_k"})
        if "top_k" in settings:
            recipe = apply_settings(recipe, {"top_k": settings["top_k"]})
            validate_top_k(recipe, settings)
            recipe = replace(recipe, **recipe.get_limits_for(recipe.top_k))
        if recipe == self.recipe:
            return self
        return replace(self, model=self.model.with_recipe(recipe), stored_recipe=self.stored_recipe or self.recipe)

    def with_top_k(self, proposals: int | None) -> "Predictor":
        """Return a predictor in which every limit below `proposals` is raised to it."""
        if proposals and proposals > MAX_PROPOSALS:
            raise RpnError(f"A model gives at most {MAX_PROPOSALS:,} proposals for an image, not {proposals:,}.")
        if not proposals or not (settings := self.recipe.get_limits_for(proposals)):
            return self
        if not (predictor := self._top_k_cache.get(proposals)):
            self._top_k_cache.clear()
            predictor = self._top_k_cache[proposals] = self.with_settings(settings)
        return predictor
