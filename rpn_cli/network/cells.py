"""Reading single cells of several feature maps, in shapes that do not depend on which cells they are.

Shapes: B images, C channels, K taps of a kernel.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class CellTable:
    """The cells of `feature_maps` [B, C, H, W] as the rows of one matrix, followed by `zero_rows` rows of padding.

    About 1/6 of a step's reads are out of bounds. Spreading them over `zero_rows`, a power of two, avoids contention in
    the backward pass.
    """

    def __init__(self, feature_maps: Sequence[Tensor], zero_rows: int = 1024) -> None:
        chunks = [feature_map.permute(0, 2, 3, 1).flatten(0, 2) for feature_map in feature_maps]
        self.cells = torch.cat([*chunks, chunks[0].new_zeros(zero_rows, chunks[0].shape[1])])
        *starts, self._first_zero_row = accumulate((chunk.shape[0] for chunk in chunks), initial=0)
        self._zero_rows = zero_rows
        self._starts = self._create_index_tensor(starts)
        self.heights = self._create_index_tensor([feature_map.shape[2] for feature_map in feature_maps])
        self.widths = self._create_index_tensor([feature_map.shape[3] for feature_map in feature_maps])

    def _create_index_tensor(self, values: list[int]) -> Tensor:
        # Fill element by element, since a host-to-device copy of a list would synchronize.
        return torch.stack([self.cells.new_full((), value, dtype=torch.long) for value in values])

    def get_row_indices(self, map_index: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """The row of cell (y, x) of feature map `map_index`. The arguments broadcast; axis 0 is the image."""
        height, width = self.heights[map_index], self.widths[map_index]
        image = torch.arange(map_index.shape[0], device=map_index.device).view(-1, *[1] * (map_index.dim() - 1))
        row = self._starts[map_index] + (image * height + y) * width + x
        inside = ((y >= 0) & (y < height)) & ((x >= 0) & (x < width))
        return row.where(inside, self.get_zero_row_indices(row))

    def get_zero_row_indices(self, keys: Tensor) -> Tensor:
        """Map arbitrary integer `keys` to indices of zero rows."""
        return self._first_zero_row + (keys & (self._zero_rows - 1))

    def is_inside(self, rows: Tensor) -> Tensor:
        return rows < self._first_zero_row

    def read_rows(self, rows: Tensor) -> Tensor:
        """`[..., C]`. Unlike indexing, `index_select` has a backward pass that can be deterministic."""
        return self.cells.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def get_kernel_taps(y: Tensor, x: Tensor, kernel: int) -> tuple[Tensor, Tensor]:
    """The cells `[..., K]` that a square kernel reads around (y, x), row by row."""
    tap = torch.arange(kernel * kernel, device=y.device)
    row_offset, column_offset = tap // kernel - kernel // 2, tap % kernel - kernel // 2
    return y[..., None] + row_offset, x[..., None] + column_offset
