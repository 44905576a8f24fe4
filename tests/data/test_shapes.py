import numpy as np

from rpn_cli.data.check import check_dataset
from rpn_cli.data.load import load_dataset
from rpn_cli.data.shapes import draw_shapes


def test_the_shapes_are_a_clean_dataset(tmp_path):
    checked = check_dataset(draw_shapes(tmp_path, "train", 30, seed=0))
    dataset = checked.dataset
    assert (len(dataset), checked.findings) == (30, ())
    assert set(np.diff(dataset.offsets)) == {1, 2, 3, 4} and set(dataset.categories) == {0, 1, 2}
    assert 19 <= dataset.boxes[:, 2:].min() < dataset.boxes[:, 2:].max() <= 70


def test_a_single_shape_fills_its_box(tmp_path):
    dataset, files = load_dataset(draw_shapes(tmp_path, "train", 30, seed=0, size=(100, 140)))
    for index in np.flatnonzero(np.diff(dataset.offsets) == 1):
        rows, columns = np.nonzero(files.read(index, None).max(axis=2) > 165)
        seen = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        assert np.abs(dataset.boxes[dataset.get_box_slice(index)] - seen).max() <= 4


def test_the_seed_decides_everything(tmp_path):
    def content(directory, seed):
        labels = draw_shapes(tmp_path / directory, "val", 2, seed)
        return labels.read_bytes(), (tmp_path / directory / "val/000002.jpg").read_bytes()

    assert content("a", 1) == content("b", 1) != content("c", 2)
