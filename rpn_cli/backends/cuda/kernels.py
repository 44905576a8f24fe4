"""Triton kernels for `Nms`, each one launch for a whole batch.

Shapes: B images, N boxes, best first. A word holds one bit for each of 32 boxes.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_BOXES_PER_PROGRAM = 64
EXACT_ROUNDING = {"enable_fp_fusion": False}  # so that an IoU right on the threshold is rounded as in the reference NMS


def compute_keep_mask(boxes: Tensor, threshold: float) -> Tensor:
    """`[B, N]`: which of `boxes` [B, N, 4] greedy NMS keeps."""
    image_count, box_count, _ = boxes.shape
    word_count = triton.cdiv(box_count, 32)
    suppression_bits = boxes.new_empty(image_count, box_count, word_count, dtype=torch.int32)
    keep = boxes.new_empty(image_count, box_count, dtype=torch.int8)
    grid = image_count, triton.cdiv(box_count, _BOXES_PER_PROGRAM), word_count
    mark_suppressed[grid](
        boxes.float().contiguous(),
        suppression_bits,
        box_count,
        word_count,
        threshold,
        _BOXES_PER_PROGRAM,
        **EXACT_ROUNDING,
    )
    resolve_keep_mask[(image_count,)](
        suppression_bits, keep, box_count, word_count, max(32, triton.next_power_of_2(word_count))
    )
    return keep.view(torch.bool)


def compute_max_overlaps(boxes: Tensor) -> Tensor:
    """`[B, N]`: each box's highest IoU with a better one."""
    image_count, box_count, _ = boxes.shape
    max_overlaps = boxes.new_empty(image_count, box_count, dtype=torch.float32)
    grid = image_count, triton.cdiv(box_count, _BOXES_PER_PROGRAM)
    find_max_overlaps[grid](boxes.float().contiguous(), max_overlaps, box_count, _BOXES_PER_PROGRAM, **EXACT_ROUNDING)
    return max_overlaps


@triton.jit(do_not_specialize=["box_count", "word_count"])
def mark_suppressed(boxes, suppression_bits, box_count, word_count, threshold, BLOCK_SIZE: tl.constexpr):
    """Set a box's bit for each worse box that it overlaps by more than the threshold."""
    image_offset = tl.program_id(0).to(tl.int64) * box_count
    indices = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    word, bit = tl.program_id(2), tl.arange(0, 32)[None, :]
    other_indices = word * 32 + bit
    overlap = _compute_iou(boxes + image_offset * 4, indices[:, None], other_indices, box_count)
    suppresses = (overlap > threshold) & (other_indices > indices[:, None])
    tl.store(
        suppression_bits + (image_offset + indices) * word_count + word,
        tl.sum(suppresses.to(tl.int32) << bit, 1),
        mask=indices < box_count,
    )


@triton.jit(do_not_specialize=["box_count", "word_count"])
def resolve_keep_mask(suppression_bits, keep, box_count, word_count, WORD_CAPACITY: tl.constexpr):
    """For each word, resolve its 32 boxes sequentially, then suppress what the kept ones overlap in later words."""
    image_offset = tl.program_id(0).to(tl.int64) * box_count
    suppression_bits += image_offset * word_count
    word_indices, bit = tl.arange(0, WORD_CAPACITY), tl.arange(0, 32)
    suppressed = tl.zeros([WORD_CAPACITY], tl.int32)
    word = 0
    while word < word_count:
        suppressed_in_word = tl.sum(tl.where(word_indices == word, suppressed, 0))
        for bit_index in tl.static_range(32):
            box = word * 32 + bit_index
            bits_in_word = tl.load(suppression_bits + box * word_count + word, mask=box < box_count, other=0)
            suppressed_in_word |= tl.where((suppressed_in_word >> bit_index) & 1 == 0, bits_in_word, 0)

        indices = word * 32 + bit
        is_kept = ((suppressed_in_word >> bit) & 1 == 0) & (indices < box_count)
        tl.store(keep + image_offset + indices, is_kept.to(tl.int8), mask=indices < box_count)
        mask = is_kept[:, None] & (word_indices < word_count)[None, :]
        suppressed |= tl.reduce(
            tl.load(suppression_bits + indices[:, None] * word_count + word_indices[None, :], mask, 0), 0, _combine_bits
        )
        word += 1


@triton.jit(do_not_specialize=["box_count"])
def find_max_overlaps(boxes, max_overlaps, box_count, BLOCK_SIZE: tl.constexpr):
    image_offset = tl.program_id(0).to(tl.int64) * box_count
    block_start = tl.program_id(1) * BLOCK_SIZE
    indices = block_start + tl.arange(0, BLOCK_SIZE)
    running_max = tl.zeros([BLOCK_SIZE, 32], tl.float32)
    other_start = 0
    while other_start < block_start + BLOCK_SIZE:
        other_indices = other_start + tl.arange(0, 32)[None, :]
        overlap = _compute_iou(boxes + image_offset * 4, indices[:, None], other_indices, box_count)
        running_max = tl.maximum(running_max, tl.where(other_indices < indices[:, None], overlap, 0.0))
        other_start += 32
    tl.store(max_overlaps + image_offset + indices, tl.max(running_max, 1), mask=indices < box_count)


@triton.jit
def _compute_iou(boxes, first, second, box_count):
    """The IoU of the boxes at the indices `first` and `second`, which broadcast; 0 for an index out of bounds."""
    first_left, first_top, first_right, first_bottom = _load_xyxy(boxes, first, box_count)
    left, top, right, bottom = _load_xyxy(boxes, second, box_count)
    width = tl.maximum(tl.minimum(first_right, right) - tl.maximum(first_left, left), 0.0)
    height = tl.maximum(tl.minimum(first_bottom, bottom) - tl.maximum(first_top, top), 0.0)
    areas = (first_right - first_left) * (first_bottom - first_top) + (right - left) * (bottom - top)
    return tl.div_rn(width * height, tl.maximum(areas - width * height, 1e-9))


@triton.jit
def _load_xyxy(boxes, index, box_count):
    box, in_bounds = boxes + index * 4, index < box_count
    left, top = tl.load(box, in_bounds, 0.0), tl.load(box + 1, in_bounds, 0.0)
    return left, top, tl.load(box + 2, in_bounds, 0.0), tl.load(box + 3, in_bounds, 0.0)


@triton.jit
def _combine_bits(first, second):
    return first | second
