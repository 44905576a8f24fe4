"""`rpn_cli.evaluate`"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rpn_cli.api.options import Count, PathLike, parse_optional_path, parse_path, split_keywords, validate_argument
from rpn_cli.api.sources import EvaluationResult, ProposalSource, open_sources
from rpn_cli.data.categories import get_category_indices
from rpn_cli.data.dataset import Dataset, select_images
from rpn_cli.data.duplicates import decode_digests, hash_files
from rpn_cli.data.findings import log_findings
from rpn_cli.data.images import ImageFiles
from rpn_cli.data.layout import get_split_role
from rpn_cli.data.load import get_default_split, inspect_dataset, load_dataset, load_labels, require_labels
from rpn_cli.data.options import DataOptions
from rpn_cli.errors import RpnError
from rpn_cli.evaluation.summary import Groups, ScoringConfig, resolve_groups
from rpn_cli.formats.base import ProposalOptions
from rpn_cli.outputs import check_output, remove_files, select_existing_files
from rpn_cli.recipe import DEFAULT_MAX_DETECTIONS
from rpn_cli.report.plots import PLOT_SUFFIXES, plot_recall
from rpn_cli.report.table_files import TABLE_SUFFIXES, check_table, write_table
from rpn_cli.report.visualization import check_misses_directory, draw_misses

log = logging.getLogger(__name__)


def evaluate(
    data: PathLike,
    *,
    model: Any = None,
    proposals: Any = None,
    top_k: int | Sequence[int] | None = None,
    ap: bool = False,
    seen: str | Sequence[str] = (),
    group: Groups = (),
    by_category: bool = False,
    by_shape: bool = False,
    table: PathLike | None = None,
    plot: PathLike | None = None,
    misses: PathLike | None = None,
    overwrite: bool = False,
    proposal_format: str | None = None,
    proposal_scale: str | float | None = None,
    proposal_ids: str | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Compute the metrics that `rpn eval-recall --json` prints: a dictionary, or a list for several sources.

    `model` is what `load` takes or returns, or a list of those. `proposals` is a file, a mapping from image id or file
    name to (xyxy boxes, scores), or a list of those; or one such pair for each image, in the data's order. `top_k` is
    the proposal counts to score. Other keywords are the data's options and the models' inference settings.
    """
    data_options, settings = split_keywords(keywords, settings)
    detection_limits = _validate_top_k(top_k)
    outputs = _Outputs(
        parse_optional_path("table", table),
        parse_optional_path("plot", plot),
        parse_optional_path("misses", misses),
        overwrite,
    )
    proposal_options = ProposalOptions(
        proposal_format=proposal_format, proposal_scale=proposal_scale, proposal_ids=proposal_ids
    )
    runtime_options = {"device": device, "batch_size": batch_size, "workers": workers}
    sources = open_sources(model, proposals, proposal_options, runtime_options, settings)
    if outputs.misses and len(sources) > 1:
        raise RpnError(f"`misses` requires exactly one model or proposal file, not {len(sources)}.")

    needs_images = bool(outputs.misses) or any(source.needs_images for source in sources.values())
    dataset, files = _open_data(parse_path("data", data), data_options, needs_images)
    input_paths = [source.path for source in sources.values() if source.path]
    input_paths += select_existing_files(data_options.get("categories"), seen, *resolve_groups(group or {}).values())
    previous_visualizations = outputs.validate_paths(dataset, files, data_options, input_paths)
    trained_masks = _find_training_images(sources, files)
    mask = _select_scored_images(dataset, list(trained_masks.values()), data_options.get("split"))
    scored_dataset, files = (
        select_images(dataset, np.flatnonzero(mask)),
        files and files.select_images(np.flatnonzero(mask)),
    )
    extras = {"ap": ap, "f1": bool(outputs.misses), "by_category": by_category, "by_shape": by_shape}
    scoring = ScoringConfig(scored_dataset, detection_limits, groups=group, seen=seen, **extras)
    _validate_seen_categories(scoring, data_options)

    # Files come first, so that an error in one is raised before any model runs.
    scoring_order = sorted(sources, key=lambda name: sources[name].needs_images)
    scored = {name: sources[name].score_proposals(scoring, files, dataset, mask) for name in scoring_order}
    results = {name: scored[name] for name in sources}
    for name, result in results.items():
        if dataset.split:
            result.summary["split"] = dataset.split
        if not mask.all():
            result.summary["excluded_training_images"] = int((~mask).sum())
        if name in trained_masks and (trained_count := (trained_masks[name] & mask).sum()):
            result.summary["on_training_images"] = True
            log.warning(f"{name} was trained on {trained_count:,} of the {len(mask):,} scored images.")
    if all(result.is_main_process for result in results.values()):
        outputs.write_results(scored_dataset, files, results, previous_visualizations)
    summaries = [{"source": name, **result.summary} for name, result in results.items()]
    return summaries if len(summaries) > 1 else next(iter(results.values())).summary


def _validate_top_k(top_k: int | Sequence[int] | None) -> list[int]:
    values = DEFAULT_MAX_DETECTIONS if top_k is None else np.ravel(np.array(top_k, object))
    if not len(values):
        raise RpnError("`top_k` needs at least one value.")
    return [validate_argument("top_k", value, Count) for value in values]


def _open_data(path: Path, options: DataOptions, needs_images: bool) -> tuple[Dataset, ImageFiles | None]:
    if "split" not in options:
        options = options | {"split": get_default_split(path, "val", **options)}
    dataset, files = load_dataset(path, **options) if needs_images else (load_labels(path, **options), None)
    require_labels(dataset)
    if dataset.split is None and len(dataset.splits) == 1:
        dataset = replace(dataset, split=dataset.splits[0])
    log_findings(dataset)
    return dataset, files


def _find_training_images(sources: Mapping[str, ProposalSource], files: ImageFiles | None) -> dict[str, np.ndarray]:
    """For each source that records its training images, a mask [I] of those among `files`."""
    records = {name: source.training_images for name, source in sources.items() if source.training_images}
    if not records or not files:
        return {}
    digests = hash_files(files.paths)
    return {name: np.isin(digests, decode_digests(record)) for name, record in records.items()}


def _select_scored_images(dataset: Dataset, trained_masks: list[np.ndarray], requested_split: str | None) -> np.ndarray:
    """[I] bool: exclude every source's training images, unless a training split was requested or no object remains."""
    mask = ~np.any([np.zeros(len(dataset), bool), *trained_masks], axis=0)
    if (
        get_split_role(str(requested_split)) in ("train", "trainval")
        or not dataset.sum_per_image(~dataset.crowd)[mask].any()
    ):
        return np.ones_like(mask)
    if not mask.all():
        log.info(f"Excluded {(~mask).sum():,} of the {len(mask):,} images, which a model was trained on.")
    return mask


def _validate_seen_categories(scoring: ScoringConfig, options: DataOptions) -> None:
    if scoring.seen is None or not (categories := options.get("categories")):
        return
    if not np.isin(scoring.seen, get_category_indices(scoring.dataset, categories)).all():
        raise RpnError("`seen` needs the boxes of the seen categories, which `categories` excludes. Name them in both.")


@dataclass(frozen=True)
class _Outputs:
    table: Path | None
    plot: Path | None
    misses: Path | None
    overwrite: bool

    def __post_init__(self) -> None:
        for kind, path, suffixes in ("table", self.table, TABLE_SUFFIXES), ("plot", self.plot, PLOT_SUFFIXES):
            if path and path.suffix.lower() not in suffixes:
                raise RpnError(f"`{kind}` must end in one of {', '.join(suffixes)}, not {path}.")
        if self.overwrite and not (self.table or self.plot):
            raise RpnError("`overwrite` has no effect without `table` or `plot`.")

    def validate_paths(
        self, dataset: Dataset, files: ImageFiles | None, options: DataOptions, input_paths: Sequence[Path]
    ) -> list[Path]:
        """Raise if an output must not be written. Returns the visualizations of an earlier run."""

        def iterate_inputs() -> Iterator[Path | str | bytes]:
            yield from (dataset.path, *input_paths)
            yield from dataset.declarations
            yield from dataset.label_files
            if files:
                yield from files.paths
            elif self.overwrite:  # the dataset's images are protected even if this job does not read them
                with suppress(RpnError):
                    yield from inspect_dataset(dataset.path, options.get("images"), options, "images")[1].paths

        if self.table:
            check_table(self.table, iterate_inputs(), self.overwrite)
        if self.plot:
            check_output(self.plot, inputs=iterate_inputs(), overwrite=self.overwrite)
        return check_misses_directory(self.misses, files, iterate_inputs()) if self.misses and files else []

    def write_results(
        self,
        dataset: Dataset,
        files: ImageFiles | None,
        results: Mapping[str, EvaluationResult],
        previous_visualizations: list[Path],
    ) -> None:
        if self.table:
            write_table({name: result.summary for name, result in results.items()}, self.table)
        if self.plot:
            evaluators = {
                name + (" (training images)" if result.summary.get("on_training_images") else ""): result.evaluator
                for name, result in results.items()
            }
            plot_recall(dataset, evaluators, self.plot)
        if self.misses and files:
            [result] = results.values()
            remove_files(previous_visualizations)
            value_range = result.value_range or files.estimate_value_range()
            drawn_count, errors = draw_misses(dataset, files, result.evaluator, value_range, self.misses)
            log.info(
                "Drew the %d images with the worst missed objects and false positives in %s.", drawn_count, self.misses
            )
            for error in errors:
                log.warning("%s It was not drawn.", error)
            if errors:
                result.summary["undrawn"] = len(errors)
