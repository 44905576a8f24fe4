import csv

import pytest

from rpn_cli.errors import RpnError
from rpn_cli.evaluation.summary import ScoringConfig
from rpn_cli.report.table_files import check_table, write_table
from rpn_cli.report.tables import escape_control_characters, format_recall_table, format_table
from tests.evaluation.cases import create_ranked_proposals, write_dataset


@pytest.fixture
def summary(tmp_path):
    dataset = write_dataset(tmp_path, [{"bbox": [0, 0, 40, 40]}, {"bbox": [100, 0, 20, 20], "category_id": 7}])
    scoring = ScoringConfig(dataset, [1, 100], groups={"a|b": ["c7"]}, seen=["c2"], ap=True)
    return scoring.build_summary(
        scoring.evaluate_proposals([(0, create_ranked_proposals([0, 0, 40, 40], [100, 0, 20, 20]))])
    )


@pytest.mark.parametrize(
    "text", ["a\xa0b", "猫\u3000犬", "a\u202fb", "می\u200cرود", "👩\u200d🔬", "cafe\u0301", "a\xadb"]
)
def test_harmless_text_is_printed_as_it_is(text):
    assert escape_control_characters(text) == text


@pytest.mark.parametrize("character", "\x1b\n\r\t\0\x7f\x9b\u2028\u202e\u2066\udce9")
def test_harmful_text_is_escaped(character):
    assert escape_control_characters(f"a{character}").isascii() and escape_control_characters(character).startswith(
        "\\"
    )


def test_wide_characters_are_aligned():
    assert format_table([["猫", "1"], ["e\u0301", "2"], ["abc", "3"]]) == "猫   1\ne\u0301    2\nabc  3"


def test_the_table_has_remarks_on_its_metrics(summary):
    summary["groups"]["a|b"]["trained_on"] = ["c7"]
    capped = {"100": {"proposals": 50, "settings": ["top_k"]}}
    lines = format_recall_table(summary | {"capped": capped, "on_training_images": True}).splitlines()
    assert "on training images" in lines[1]
    assert [("capped at 50 proposals by top_k" in line) for line in lines if line.startswith("top")] == [
        False,
        True,
    ] * 2
    assert next(line for line in lines if line.startswith("a|b")).endswith("trained on c7")
    assert next(line for line in lines if line.startswith("best")).split()[1:] == [*["100.0"] * 3, "0.1", "none"]


def test_equal_definitions_share_one_table(summary):
    text = format_recall_table(summary)
    assert "coco and detectron definitions" in text and text.count("medium  large") == 1
    summary["ar"]["detectron"]["100"]["all"] = 0.123
    blocks = {block.split()[0]: block for block in format_recall_table(summary).split("\n\n")}
    assert "12.3" in blocks["detectron"] and "12.3" not in blocks["coco"]


def test_a_csv_contains_the_metrics_and_no_formula(summary, tmp_path):
    names = ["=1+1", " @x", "-a", "+a", "\tb", 'a,"b"\nc', "plain"]
    write_table(dict.fromkeys(names, summary), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["source"] for row in rows[::2]] == ["'=1+1", "' @x", "'-a", "'+a", "\\tb", 'a,"b"\\nc', "plain"]
    full, group = rows[:2]
    assert [full[key] for key in ("AR@1", "AR@100", "large AR@100", "AP", "unseen AR@10")] == [
        *("50.0", "100.0", "", "100.0", "100.0")
    ]
    assert [group[key] for key in ("subset", "objects", "AR@1", "small AR@100")] == ["group a|b", "1", "0.0", "100.0"]


def test_markdown_keeps_text_as_text(summary, tmp_path):
    write_table({"_a_ my_run *b* [c](d) <i>&amp; `e` $f$ \\|": summary}, tmp_path / "t.md")
    _, _, full, group = (tmp_path / "t.md").read_text().splitlines()
    assert full.startswith(r"| \_a\_ my_run \*b\* \[c\](d) &lt;i&gt;&amp;amp; \`e\` \$f\$ \\\| | all | 2 | 50.0 |")
    assert r"| group a\|b |" in group


@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", "image,x,y\n"), ("t.md", "| source | subset | objects |\n|-|-|-|\nMy notes\n")]
)
def test_another_document_needs_overwrite(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(RpnError, match="overwrite"):
        check_table(tmp_path / name, [], overwrite=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "row"), [("t.csv", '"Ours, é",all,=1+1'), ("t.md", r"| **Ours** \| é | all | 44 |")])
def test_a_table_keeps_added_rows(summary, tmp_path, name, row, encoding):
    path = tmp_path / name
    write_table({"a|b": summary}, path)
    original = path.read_text().splitlines()
    path.write_text("\r\n".join([*original, row]), encoding)
    for _ in range(2):
        check_table(path, [], overwrite=False)
        write_table({"a|b": summary}, path)
        *generated, added = path.read_text("utf-8").splitlines()
        assert generated == original and added.startswith(row)


def test_a_table_keeps_added_columns_and_drops_stale_metrics(summary, tmp_path):
    path = tmp_path / "t.csv"
    write_table({"a": summary, "b": summary}, path)
    header, first, *others = path.read_text().splitlines()
    path.write_text("\n".join([f"{header},notes", f"{first},first try", *others]))
    write_table({"a": {key: value for key, value in summary.items() if key not in ("ap", "groups")}}, path)
    with path.open(newline="") as file:
        actual = [(row["source"], row["subset"], row["AP"], row["notes"]) for row in csv.DictReader(file)]
    assert actual == [("a", "all", "", "first try"), ("b", "all", "100.0", ""), ("b", "group a|b", "", "")]
