"""The single path from images to proposals, for validation, evaluation, export and the Python API."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rpn_cli.geometry.views import View
from rpn_cli.inference.batching import Crop, SourceImage, batch_views_by_shape
from rpn_cli.inference.engine import Engine, clamp_count
from rpn_cli.inference.inputs import crop_view
from rpn_cli.inference.tiling import merge_views
from rpn_cli.network.candidates import Candidates
from rpn_cli.proposals import Proposals
from rpn_cli.runtime.device import get_default_worker_count
from rpn_cli.runtime.threads import defer_errors, map_ahead, map_in_background, map_with_partitioned_threads

# Returns an image, [H, W, 3] uint8, or None if it is unreadable. It then has no proposals.
type ImageReader = Callable[[], np.ndarray | None]
type _BatchResults = Iterable[tuple[Crop, Candidates]]

_MAX_PREFETCHED_PIXELS = 300_000_000
_MAX_PENDING_PIXELS_ON_CPU = 10_000_000  # a large photo gains little from a batch, so it does not wait for one


class Proposer:
    """Overlaps decoding, the engine, and merging with the caller's own work."""

    def __init__(self, engine: Engine, workers: int | None = None) -> None:
        self.engine = engine
        self.workers = get_default_worker_count(engine.device) if workers is None else workers

    @property
    def runs_on_cpu(self) -> bool:
        return self.engine.device.type == "cpu"

    def stream(self, readers: Iterable[ImageReader]) -> Iterator[Proposals]:
        """Yield each image's proposals, in order, with a bounded number of pixels in memory."""
        pending: deque[SourceImage] = deque()

        def enqueue_images(images: Iterable[tuple[SourceImage, list[Crop]]]) -> Iterator[list[Crop]]:
            for source, crops in images:
                pending.append(source)
                yield crops

        with defer_errors(readers) as valid_readers, defer_errors(self._read_images(valid_readers)) as images:
            engine, max_pixels = self.engine, _MAX_PENDING_PIXELS_ON_CPU if self.runs_on_cpu else _MAX_PREFETCHED_PIXELS
            batches = batch_views_by_shape(
                enqueue_images(images), engine.get_padded_size, engine.batch_size, max_pixels
            )
            yield from self._merge_results(self._run_batches(batches), pending)

    def _read_images(self, readers: Iterable[ImageReader]) -> Iterator[tuple[SourceImage, list[Crop]]]:
        """The prefetch count follows the largest image so far."""
        max_pixel_count, max_prefetch_count = 0, self.workers + 2 * self.engine.batch_size

        def get_prefetch_count() -> int:
            return clamp_count(_MAX_PREFETCHED_PIXELS / max_pixel_count, max_prefetch_count) if max_pixel_count else 1

        for source, crops in map_ahead(self._crop_image, enumerate(readers), self.workers, get_prefetch_count):
            max_pixel_count = max(max_pixel_count, source.size[0] * source.size[1])
            yield source, crops

    def _crop_image(self, indexed_reader: tuple[int, ImageReader]) -> tuple[SourceImage, list[Crop]]:
        index, read_image = indexed_reader
        image = read_image()
        if image is None:
            return SourceImage(index, (0, 0), []), []
        size = image.shape[1], image.shape[0]
        source = SourceImage(index, size, self.engine.list_views(size))
        return source, [Crop(source, view, crop_view(image, view)) for view in source.views]

    def _run_batches(self, batches: Iterable[list[Crop]]) -> Iterator[_BatchResults]:
        def run_batch(crops: list[Crop]) -> _BatchResults:
            return zip(crops, self.engine.run_batch(crops))

        if self.runs_on_cpu:
            return map_with_partitioned_threads(run_batch, batches, self.engine.max_concurrency)
        return map_in_background(run_batch, batches)

    def _merge_results(self, batches: Iterable[_BatchResults], pending: deque[SourceImage]) -> Iterator[Proposals]:
        """Yield each `pending` image once all its views and all earlier images are complete."""
        results: dict[int, dict[View, Candidates]] = defaultdict(dict)

        def pop_complete_images() -> Iterator[Proposals]:
            while pending and len(results[pending[0].stream_index]) == len(pending[0].views):
                source = pending.popleft()
                candidates_by_view = results.pop(source.stream_index)
                views = [(view, candidates_by_view[view]) for view in source.views]
                yield merge_views(source.size, views, self.engine.top_k, self.engine.nms_iou)

        for batch in batches:
            for crop, candidates in batch:
                results[crop.source.stream_index][crop.view] = candidates
            yield from pop_complete_images()
        yield from pop_complete_images()
