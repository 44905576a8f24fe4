import pytest

from rpn_cli.data.categories import expand_category_specs, get_category_indices
from rpn_cli.data.load import load_labels
from rpn_cli.errors import RpnError


def test_shipped_lists():
    voc, base, novel = (set(expand_category_specs([name])) for name in ("voc", "coco-base", "coco-novel"))
    assert (len(voc), len(base), len(novel), len(base | novel)) == (20, 48, 17, 65)
    assert voc - base - novel == {"potted plant", "dining table"}


def test_names_and_files_combine_without_repeats(tmp_path):
    path = tmp_path / "mine"
    path.write_bytes("\ufeffdog\r\n\r\n nut, salted \r\n".encode())
    assert expand_category_specs(["cat, hot dog,dog", str(path)]) == ("cat", "hot dog", "dog", "nut, salted")
    assert len(expand_category_specs([",".join(map(str, range(500)))])) == 500


@pytest.mark.parametrize(("spec", "reason"), [(" ,", "names no category"), ("absent.txt", "Cannot read")])
def test_a_spec_without_names_is_rejected(spec, reason):
    with pytest.raises(RpnError, match=reason):
        expand_category_specs([spec])


def test_all_categories_of_a_name_are_selected(project):
    project.categories.append({"id": 0, "name": "dog"})
    project.declare_image("a.png")
    assert get_category_indices(load_labels(project.write_annotations()), ["dog"]).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("name", "hint"), [("dgo", "mean 'dog'"), ("CAT", "mean 'cat'"), ("coco_base", "'coco-base'"), ("x", "has 'cat'")]
)
def test_a_mistyped_name_gets_a_suggestion(project, name, hint):
    project.declare_image("a.png")
    with pytest.raises(RpnError, match=f"no category '{name}'.*{hint}"):
        load_labels(project.write_annotations(), categories=[name])


def test_non_voc_is_the_rest_of_coco():
    voc, others = (set(expand_category_specs(name)) for name in ("voc", "non-voc"))
    assert (len(others), len(voc | others)) == (60, 80)
    assert set(expand_category_specs(["coco-base", "coco-novel"])) < voc | others


def test_specs_are_expanded_for_the_api_too(project):
    project.categories = [
        {"id": 1, "name": "cafe\u0301", "frequency": "r"},
        {"id": 2, "name": "nut, salted", "frequency": "f"},
        {"id": 3, "name": "dog", "frequency": "r"},
    ]
    project.declare_image("a.png")
    dataset = load_labels(project.write_annotations())
    for specs, indices in (("caf\u00e9,dog", [0, 2]), (["nut, salted"], [1]), ("lvis-rare", [0, 2])):
        assert get_category_indices(dataset, specs).tolist() == indices
    with pytest.raises(RpnError, match='"frequency" is "c"'):
        get_category_indices(dataset, "lvis-common")
