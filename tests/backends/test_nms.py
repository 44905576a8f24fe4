import numpy as np
import pytest
import torch
import torchvision

from rpn_cli.backends.cpu.nms import CpuNms
from rpn_cli.network.candidates import DROPPED, Candidates
from rpn_cli.network.nms import Nms
from tests.support import sample_boxes


@pytest.fixture(params=[Nms, CpuNms])
def nms(request):
    return request.param()


@pytest.mark.parametrize("seed", range(40))
def test_each_level_keeps_what_torchvisions_full_nms_keeps(nms, seed):
    rng = np.random.default_rng(seed)
    threshold, count, levels = rng.uniform(0.1, 0.8), int(rng.choice([1, 7, 40, 150, 2000])), []
    for size in rng.integers(1, 200, rng.integers(1, 6)):
        boxes = np.stack([sample_boxes(rng, size, (60, 60), smallest=8) for _ in range(2)])
        scores = -np.sort(rng.exponential(rng.uniform(0.2, 3), (2, size))).round(seed % 3 + 1)  # with ties
        scores[rng.random(scores.shape) < 0.05] = DROPPED
        levels.append(Candidates(torch.from_numpy(boxes), torch.from_numpy(scores)))

    for image, (actual_boxes, actual_scores) in enumerate(zip(*nms.suppress_per_level(levels, threshold, count))):
        expected = []
        for boxes, scores in levels:
            rows = torch.cat([boxes[image], scores[image, :, None]], dim=1)[scores[image].isfinite()]
            expected += rows[torchvision.ops.nms(rows[:, :4], -torch.arange(len(rows)).double(), threshold)].tolist()
        actual = torch.cat([actual_boxes, actual_scores[:, None]], dim=1)[actual_scores.isfinite()]
        assert actual.tolist() == sorted(expected, key=lambda row: -row[4])[:count]


def test_soft_nms_equals_a_loop(nms):
    boxes = torch.from_numpy(sample_boxes(np.random.default_rng(0), 600, (300, 300), smallest=30))
    scores = torch.linspace(0.9, 0.1, 600, dtype=torch.float64)
    highest = [0, *(torchvision.ops.box_iou(boxes[i, None], boxes[:i]).max().item() for i in range(1, 600))]
    factors = [min(1, 2 - 2 * overlap) for overlap in highest]
    softened = nms.apply_soft_nms(Candidates(boxes[None], scores.log()[None])).log_scores[0].exp()
    torch.testing.assert_close(softened, scores * torch.tensor(factors, dtype=torch.float64))
    assert 50 < sum(factor < 1 for factor in factors) < 590


def sample_clustered_boxes(rng, count, image_size, dtype):
    """Clusters of near copies, of all sizes, with some exact copies and some boxes that have no area."""
    centres = sample_boxes(rng, count // 4, (image_size, image_size), smallest=1)
    boxes = centres[rng.integers(len(centres), size=count)]
    wh = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    boxes += rng.uniform(-0.2, 0.2, boxes.shape) * wh * (rng.random((count, 1)) > 0.1)
    return torch.from_numpy(boxes * (rng.random((count, 1)) > 0.05)).to(dtype)


@pytest.mark.parametrize("seed", range(30))
def test_comparing_only_near_pairs_misses_none(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    count, image_size, threshold = (
        rng.integers(250, 1200),
        rng.choice([40, 800, 20_000]),
        rng.choice([0.5, 0.7, 0.9, 1]),
    )
    boxes = sample_clustered_boxes(rng, count, image_size, (torch.float32, torch.float64)[seed % 2])[None]
    candidates = Candidates(boxes, -torch.arange(count, dtype=boxes.dtype)[None] / count)
    expected = Nms()(candidates, threshold), Nms().apply_soft_nms(candidates)
    monkeypatch.delattr(Nms, "compute_image_keep_mask")  # disables the fallback to the reference
    monkeypatch.delattr(Nms, "compute_max_overlaps")
    torch.testing.assert_close((CpuNms()(candidates, threshold), CpuNms().apply_soft_nms(candidates)), expected)


@pytest.mark.parametrize("kind", ["equal", "clusters", "inverted", "nan", "infinite"])
@pytest.mark.parametrize("threshold", [0, 0.7])
def test_clusters_and_diverged_boxes_match_the_reference_nms(kind, threshold):
    rng = np.random.default_rng(0)
    boxes = sample_clustered_boxes(rng, 600, 300, torch.float32)
    if kind in ("equal", "clusters"):
        boxes = boxes[rng.integers(1 if kind == "equal" else 3, size=600)]
    elif kind == "inverted":
        boxes[0] = torch.tensor([900, 900, 0, 0])
    else:
        boxes[::7, 2] = torch.nan if kind == "nan" else torch.inf
    assert CpuNms().compute_keep_mask(boxes[None], threshold).equal(Nms().compute_keep_mask(boxes[None], threshold))


@pytest.mark.parametrize("tenths", range(1, 10))
def test_an_iou_equal_to_the_threshold_matches_the_reference_nms(tenths):
    pair = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, tenths]])
    boxes = torch.cat([pair + 20 * index for index in range(150)])[None]
    assert CpuNms().compute_keep_mask(boxes, tenths / 10).equal(Nms().compute_keep_mask(boxes, tenths / 10))
