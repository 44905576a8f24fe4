"""No sequence of commands changes a file that rpn did not write, or that the user has modified since."""

import random
from pathlib import Path

from click.testing import CliRunner
from PIL import Image

from rpn_cli.cli.main import main
from rpn_cli.formats import FORMATS

DIRECTORIES = ["data/labels", "data/images", "data", "out", "out"]
FILES = ["out/a.json", "out/a.json", "out/b.npz", "notes.json", "data/labels/0.txt", "data/images/1.jpg"]
EDITABLE_PREFIXES = (b"0 0.", b"[{", b'{"info"', b"<?xml", b"\xff\xd8")  # YOLO, COCO, SVG and JPEG
STEP_COUNT = 40


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write_user_files(rng):
    for directory in "data/labels", "data/images", "other", "out":
        Path(directory).mkdir(parents=True)
    for index in range(3):
        for directory in "data/images", "other":
            Image.frombytes("RGB", (8, 6), rng.randbytes(144)).resize((64, 48)).save(f"{directory}/{index}.jpg")
        Path(f"data/labels/{index}.txt").write_text("0 0.5 0.5 0.4 0.4\n" * (index < 2))
    Image.new("RGB", (64, 48)).save("other/new.jpg")
    for name in "notes.json", "notes.md", "notes.svg", "out/0001-1.jpg":
        Path(name).write_text("written by the user")


def draw_command(rng, model):
    """Return the arguments, and the one file that `--overwrite` permits them to replace."""
    export = ["export-proposals", rng.choice(["data", "data/images", "other", "other/new.jpg"]), "--top-k", "2"]
    evaluate, out = ["eval-recall", "data"], rng.choice(FILES)
    arguments, target = rng.choice(
        [
            ([*export, "--format", rng.choice(FORMATS[:-1]), "--out", out], out),
            ([*export, "--format", "yolo", "--out", rng.choice(DIRECTORIES)], None),
            ([*export, "--format", "yolo", "--out", "out"], None),
            ([*export, "--out", "out/b.npz", "--preview", rng.choice(DIRECTORIES)], "out/b.npz"),
            ([*evaluate, "--misses", rng.choice(["misses", *DIRECTORIES])], None),
            ([*evaluate, "--table", "notes.md"], "notes.md"),
            ([*evaluate, "--plot", plot := rng.choice(["notes.svg", "out/plot.svg"])], plot),
            (["convert", str(model), "--to", "rpn", "--out", out], out),
        ]
    )
    arguments += [] if arguments[0] == "convert" else ["--model", str(model)]
    return ([*arguments, "--overwrite"], target and Path(target)) if rng.random() < 0.3 else (arguments, None)


def test_commands_change_only_generated_files(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    write_user_files(rng)
    expected, exit_codes = read_files(), []
    for _ in range(STEP_COUNT):
        arguments, replaceable = draw_command(rng, trained)
        exit_codes.append(CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code)
        actual = read_files()
        if replaceable and actual.get(replaceable) != expected.get(replaceable):
            expected.pop(replaceable, None)
        assert {path: actual.get(path) for path in expected} == expected, arguments
        editable = sorted(path for path in actual.keys() - expected if actual[path].startswith(EDITABLE_PREFIXES))
        if editable and rng.random() < 0.5:
            path = rng.choice(editable)
            if (content := actual[path][::-1].replace(b"1", b"2", 1)[::-1]) != actual[path]:
                path.write_bytes(content)
                expected[path] = content
    assert exit_codes.count(0) >= 5 and exit_codes.count(1) >= 5
