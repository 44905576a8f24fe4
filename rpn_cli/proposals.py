"""One image's proposals: the type that inference returns, files store and evaluation reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

# A model's xyxy coordinates are rounded to multiples of this step. Those multiples and their differences are exact in
# float32 and in short decimals, so every file format stores identical boxes.
CORNER_STEP = 1 / 16
SCORE_DECIMALS = 7
NO_CATEGORY = -1


@dataclass(frozen=True, slots=True, eq=False)
class Proposals:
    """Sorted by descending score, in the labels' pixels. Unpacks as `boxes, scores`, without the optional columns."""

    boxes: np.ndarray  # [N, 4] float64: x, y, width, height
    scores: np.ndarray  # [N] float64; a model's are in 0..1
    categories: np.ndarray | None = None  # [N] signed int: an index into the source's categories, or NO_CATEGORY
    features: np.ndarray | None = None  # [N, C] float

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.boxes, self.scores))

    def select(self, rows: slice | np.ndarray) -> "Proposals":
        """Index every column with `rows`: a slice, an index array or a boolean mask."""
        categories = None if self.categories is None else self.categories[rows]
        features = None if self.features is None else self.features[rows]
        return Proposals(self.boxes[rows], self.scores[rows], categories, features)

    def top(self, count: int | None) -> "Proposals":
        return self.select(slice(count))


NO_PROPOSALS = Proposals(np.zeros((0, 4)), np.zeros(0))


def concatenate_proposals(chunks: Iterable[Proposals]) -> Proposals:
    """Join the rows in order, without sorting them.

    The result has each optional column that any chunk has. Rows that lack it get NO_CATEGORY, or features of NaN.
    """
    chunks = list(chunks) or [NO_PROPOSALS]

    def concatenate_column(columns: list[np.ndarray | None], fill_value: float) -> np.ndarray | None:
        if (first := next((column for column in columns if column is not None), None)) is None:
            return None
        return np.concatenate(
            [
                np.full((len(chunk.scores), *first.shape[1:]), fill_value, first.dtype) if column is None else column
                for chunk, column in zip(chunks, columns)
            ]
        )

    return Proposals(
        np.concatenate([chunk.boxes for chunk in chunks]),
        np.concatenate([chunk.scores for chunk in chunks]),
        concatenate_column([chunk.categories for chunk in chunks], NO_CATEGORY),
        concatenate_column([chunk.features for chunk in chunks], np.nan),
    )
