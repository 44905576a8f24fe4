"""`rpn_cli.export_proposals`"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rpn_cli.api.export_data import ExportData, open_export_data
from rpn_cli.api.load import load
from rpn_cli.api.options import PathLike, parse_optional_path, parse_path, split_keywords
from rpn_cli.api.predictor import MinScore, Predictor
from rpn_cli.data.images import UnreadableImage
from rpn_cli.errors import RpnError
from rpn_cli.files import resolve_path
from rpn_cli.formats.writing import prepend_ground_truth, select_format, write_proposals
from rpn_cli.geometry.proposal_filter import ProposalFilter
from rpn_cli.inference.dataset_inference import DatasetInference
from rpn_cli.outputs import check_output_directory
from rpn_cli.proposals import Proposals
from rpn_cli.report.visualization import draw_proposals, format_visualization_name, is_visualization, save_visualization
from rpn_cli.runtime.distributed import init_distributed

log = logging.getLogger(__name__)

PREVIEW_IMAGES = 100
PREVIEW_BOXES = 20  # per image, unless `min_score` has selected the boxes


class Exported(NamedTuple):
    images: int
    boxes: int  # with any added labels
    format: str
    highest_score: float | None  # of the model's proposals before any was dropped
    unreadable: list[str]  # an error message for each unreadable image


def export_proposals(
    data: PathLike | Sequence[PathLike],
    *,
    model: PathLike,
    out: PathLike,
    format: str | None = None,
    top_k: int | None = None,
    min_score: MinScore = None,
    nms: float | None = None,
    add_ground_truth: bool = False,
    preview: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Exported:
    """Write a model's proposals for a dataset, a directory of images or image files.

    Other keywords are the data's options and the model's inference settings.
    """
    data_options, settings = split_keywords(keywords, settings)
    out, preview = parse_path("out", out), parse_optional_path("preview", preview)
    format = select_format(out, format)
    if data_options.get("categories") and not add_ground_truth:
        raise RpnError("`categories` has no effect on proposals. It chooses the labels that `add_ground_truth` adds.")
    if preview and resolve_path(preview) == resolve_path(out):
        raise RpnError(f"`out` and `preview` are both {out}. They must differ.")
    predictor = load(model, device=device, batch_size=batch_size, workers=workers, settings=settings)
    proposal_filter = predictor.create_filter(min_score, nms, top_k)
    predictor = _raise_proposal_limits(proposal_filter.top_k, predictor, settings)
    source = open_export_data(data, data_options, format, predictor.categories if add_ground_truth else None)
    inputs = [predictor.path, *source.inputs]
    stream = _ProposalStream(source, proposal_filter, add_ground_truth)
    with init_distributed(predictor.device) as distributed:
        inference = predictor.create_dataset_inference(source.files, distributed)
        if distributed.is_main_process:
            max_boxes = None if proposal_filter.min_score else PREVIEW_BOXES
            previews = _Preview(preview, source, inputs, max_boxes) if preview else None
            proposals, orientations = stream.generate_proposals(inference, previews), source.orientations
            write_proposals(
                out,
                format,
                source.dataset,
                source.paths,
                proposals,
                orientations=orientations,
                inputs=inputs,
                overwrite=overwrite,
            )
            stream.warn_if_empty()
            if previews:
                previews.log_summary()
        else:
            for _ in inference.stream_proposals():  # sends this shard's proposals to the main process
                pass
        boxes, highest_score = distributed.gather((stream.proposal_count + stream.label_count, stream.highest_score))[0]
        return Exported(len(source.dataset), boxes, format, highest_score, inference.report_unreadable())


def _raise_proposal_limits(top_k: int | None, predictor: Predictor, settings: Mapping[str, Any]) -> Predictor:
    if top_k and (too_low := sorted(predictor.recipe.get_limits_for(top_k).keys() & settings.keys())):
        setting = {too_low[0]: getattr(predictor.recipe, too_low[0])}
        raise RpnError(f"`top_k={top_k}` asks for more proposals than `settings={setting}` allows.")
    return predictor.with_top_k(top_k)


class _Preview:
    """Draws the first `PREVIEW_IMAGES` images. The constructor validates `directory` and changes nothing."""

    def __init__(
        self, directory: Path, source: ExportData, inputs: Sequence[Path | str | bytes], max_boxes: int | None
    ) -> None:
        self.directory, self.files, self.max_boxes = directory, source.files, max_boxes
        self.drawn_count, self.is_truncated = 0, False
        self.names = [
            format_visualization_name(rank, path) for rank, path in enumerate(source.paths[:PREVIEW_IMAGES], 1)
        ]
        inputs = [*inputs, *source.paths]
        check_output_directory(
            directory, is_generated=is_visualization, will_write=self.names.__contains__, inputs=inputs
        )

    def draw_image(self, index: int, proposals: Proposals, value_range: tuple[int, int] | None) -> None:
        if index < len(self.names):
            with suppress(UnreadableImage):  # inference reports it
                image = draw_proposals(self.files.read(index, value_range), proposals, self.max_boxes)
                save_visualization(image, self.directory / self.names[index])
                self.drawn_count += 1
                self.is_truncated |= self.max_boxes is not None and len(proposals.scores) > self.max_boxes

    def log_summary(self) -> None:
        message = f"Drew {self.drawn_count:,} of the {len(self.files):,} images in {self.directory}"
        if self.is_truncated:
            message += f", with only the top {self.max_boxes} boxes of each. With `min_score`, every box is drawn"
        log.info(f"{message}.")


@dataclass
class _ProposalStream:
    """Filters and counts proposals while they are written."""

    source: ExportData
    proposal_filter: ProposalFilter
    add_ground_truth: bool
    proposal_count: int = field(default=0, init=False)
    label_count: int = field(default=0, init=False)
    highest_score: float | None = field(default=None, init=False)

    def generate_proposals(self, inference: DatasetInference, preview: _Preview | None) -> Iterator[Proposals]:
        for index, raw in enumerate(inference.stream_proposals()):
            if len(raw.scores):
                self.highest_score = max(self.highest_score or 0.0, float(raw.scores[0]))
            filtered = self.proposal_filter(raw)
            if preview:
                preview.draw_image(index, filtered, inference.value_range)
            written = prepend_ground_truth(self.source.dataset, index, filtered) if self.add_ground_truth else filtered
            self.proposal_count += len(filtered.scores)
            self.label_count += len(written.scores) - len(filtered.scores)
            yield written

    def warn_if_empty(self) -> None:
        if not self.proposal_count and self.highest_score is not None:
            highest = math.floor(self.highest_score * 1e4) / 1e4  # so that it keeps a box as the threshold
            log.warning(
                f"No proposal reached `min_score={self.proposal_filter.min_score:g}`: the highest score was {highest}."
            )
