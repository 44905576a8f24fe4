"""Run a model over a dataset's images, sharded across the ranks of a distributed job."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial, reduce
from itertools import batched, takewhile
from operator import add

import numpy as np

from rpn_cli.data.images import ImageFiles, UnreadableImage
from rpn_cli.evaluation.evaluator import RecallEvaluator
from rpn_cli.inference.proposer import Proposer
from rpn_cli.progress import ProgressBar
from rpn_cli.proposals import Proposals
from rpn_cli.runtime.distributed import DistributedContext

log = logging.getLogger(__name__)

ScoreFunction = Callable[[Iterable[tuple[int, Proposals]]], RecallEvaluator]  # of images by their index

_IMAGES_PER_SCORING_CHUNK = 1024


class DatasetInference:
    """One pass. An unreadable image is reported and has no proposals, so its objects count as missed."""

    def __init__(
        self,
        proposer: Proposer,
        files: ImageFiles,
        value_range: tuple[int, int] | None,
        distributed: DistributedContext,
        should_stop: Callable[[], bool] = lambda: False,  # ends a pass early, whose result is then incomplete
    ) -> None:
        self.proposer, self.files, self.distributed, self.should_stop = proposer, files, distributed, should_stop
        self.value_range = value_range or files.estimate_value_range()
        self._unreadable: list[str] = []

    def evaluate_recall(self, scores: Sequence[ScoreFunction]) -> list[RecallEvaluator]:
        """One evaluator for each of `scores`, over the images of all ranks."""
        totals = [score([]) for score in scores]
        with closing(self._iterate_local_images()) as images:
            for chunk in batched(images, _IMAGES_PER_SCORING_CHUNK):
                totals = [total + score(chunk) for total, score in zip(totals, scores)]
        return [reduce(add, shards) for shards in zip(*self.distributed.gather(totals))]

    def map_proposals(self, transform: Callable[[int, Proposals], Proposals]) -> dict[int, Proposals]:
        """`transform(index, proposals)` for every image, by index. Each rank computes its own shard."""
        local_results = {index: transform(index, proposals) for index, proposals in self._iterate_local_images()}
        return {
            index: proposals for shard in self.distributed.gather(local_results) for index, proposals in shard.items()
        }

    def stream_proposals(self) -> Iterator[Proposals]:
        """Yield every image's proposals, in order."""
        return self.distributed.interleave(self._stream_local_proposals(), len(self.files))

    def report_unreadable(self) -> list[str]:
        """After the pass, log and return the errors of the unreadable files of all ranks."""
        errors = sorted(message for messages in self.distributed.gather(self._unreadable) for message in messages)
        for error in errors:
            log.warning("%s It has no proposals, and its objects count as missed.", error)
        return errors

    def _iterate_local_images(self) -> Generator[tuple[int, Proposals], None, None]:
        with closing(self._stream_local_proposals()) as proposals:
            yield from zip(
                self.distributed.get_shard(len(self.files)), takewhile(lambda _: not self.should_stop(), proposals)
            )

    def _stream_local_proposals(self) -> Generator[Proposals, None, None]:
        shard = self.distributed.get_shard(len(self.files))
        indices = takewhile(lambda _: not self.should_stop(), shard)  # so that a stop does not wait for a batch to fill
        stream = self.proposer.stream(partial(self._read_image, index) for index in indices)
        yield from ProgressBar(
            stream,
            "Proposing",
            len(shard),
            leave=False,
            unit="img",
            disable=not self.distributed.is_main_process or None,
        )

    def _read_image(self, index: int) -> np.ndarray | None:
        try:
            return self.files.read(index, self.value_range)
        except UnreadableImage as error:
            self._unreadable.append(str(error))
            return None
