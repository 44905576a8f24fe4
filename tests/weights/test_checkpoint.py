import os
import pickle
from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch

from rpn_cli import RpnError
from rpn_cli.weights.checkpoint import ForeignCheckpoint, read_state_dict
from rpn_cli.weights.frameworks.config import UnreadableConfigError, parse_python_config, parse_yacs_config

SAVERS = {
    "zip": torch.save,
    "old": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "pickle": lambda content, path: path.write_bytes(pickle.dumps(content)),
}


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("saver", SAVERS)
def test_tensors_are_read_and_other_objects_never_run(saver, tmp_path):
    shared = torch.randn(6, 4)
    state = torch.nn.BatchNorm2d(3).state_dict() | {
        "view": shared[1:, 1::2].T,
        "half": shared.bfloat16(),
        "parameter": torch.nn.Parameter(shared),
        "empty": torch.zeros(0, 4),
    }
    others = {
        "args": Namespace(lr=0.1, out=tmp_path),
        "hook": DirectoryCreator(tmp_path / "ran"),
        "random": np.random.get_state(),
    }
    SAVERS[saver]({"state_dict": {f"module.{key}": value for key, value in state.items()}, **others}, tmp_path / "a")
    torch.testing.assert_close(read_state_dict(tmp_path / "a"), dict(state), rtol=0, atol=0)
    assert ForeignCheckpoint(tmp_path / "a").get_entry("args", "lr") == 0.1
    assert not (tmp_path / "ran").exists()


def test_arrays_and_safetensors_are_read_whatever_the_name(tmp_path):
    (tmp_path / "a.bin").write_bytes(pickle.dumps({"model": {"w": np.eye(2, 3, dtype=np.float32).T}}, protocol=2))
    safetensors.torch.save_file({"model.w": torch.eye(3, 2)}, tmp_path / "b.bin")
    for name in ("a.bin", "b.bin"):
        torch.testing.assert_close(read_state_dict(tmp_path / name), {"w": torch.eye(3, 2)})


@pytest.mark.parametrize("saver", SAVERS)
def test_a_truncated_file_is_rejected(saver, tmp_path):
    SAVERS[saver]({"w": torch.randn(500)}, tmp_path / "full")
    content = (tmp_path / "full").read_bytes()
    for end in [0, *np.random.default_rng(0).integers(len(content) - 30, size=20)]:
        (tmp_path / "truncated").write_bytes(content[:end])
        with pytest.raises(RpnError, match="corrupt"):
            read_state_dict(tmp_path / "truncated")


def test_the_model_is_found_under_any_wrapper_but_never_guessed(tmp_path):
    def load_state_dict(*wrappers):
        torch.save({key: {"a.b": torch.tensor(index)} for index, key in enumerate(wrappers)}, tmp_path / "a.pth")
        return ForeignCheckpoint(tmp_path / "a.pth").get_state_dict("a.b")

    assert load_state_dict("my_detector") == {"a.b": 0}
    assert load_state_dict("model_ema", "model") == {"a.b": 1}
    with pytest.raises(RpnError, match=r"several models, under 'teacher', 'student'"):
        load_state_dict("teacher", "student")


def test_a_python_config_is_merged_as_mmengine_merges_and_never_run(tmp_path):
    (tmp_path / "base.py").write_text("k = 2 * 4\nmodel = dict(a=dict(x=k, y=-1), b=dict(x=1), c={'z': (1, 2)})")
    text = f"""
_base_ = ['base.py']
import os
made = os.mkdir({str(tmp_path / "ran")!r})
shared = dict(y=3)
model = dict(a=dict(**shared), b=dict(_delete_=True, y=2), d=[len('ab')], e={{{{_base_.k}}}})
"""
    config = parse_python_config(text, tmp_path)
    assert [config.get(f"model.{path}") for path in ("a.x", "a.y", "b.x", "b.y", "c.z")] == [8, 3, None, 2, [1, 2]]
    for path in ("model.d", "model.e.x"):
        with pytest.raises(UnreadableConfigError, match="with code"):
            config.get(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change", ["model['a'] = 2", "model.update(a=2)", "_base_.model.a = 2", "if 1:\n  model = {}", "model |= dict(a=2)"]
)
def test_a_value_that_code_may_change_is_not_trusted(change, tmp_path):
    with pytest.raises(UnreadableConfigError, match="with code"):
        parse_python_config(f"model = dict(a=1)\n{change}", tmp_path)


def test_a_yaml_config_inherits_and_is_never_run(tmp_path):
    trap = f"!!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']"
    (tmp_path / "base.yaml").write_text(f"MODEL:\n  A: (1, 2)\n  B: !!python/tuple [3]\n  C: {trap}\n  D: 1")
    config = parse_yacs_config("_BASE_: base.yaml\nMODEL: {D: 2}", tmp_path)
    assert [config.get(f"MODEL.{key}") for key in "ABD"] == [[1, 2], [3], 2]
    with pytest.raises(UnreadableConfigError, match="with code"):
        config.get("MODEL.C")
    assert not (tmp_path / "ran").exists()

    (tmp_path / "base.yaml").write_text("_BASE_: base.yaml")
    for text in ("_BASE_: base.yaml", "_BASE_: gone.yaml", "MODEL: [", "3"):
        with pytest.raises(UnreadableConfigError):
            parse_yacs_config(text, tmp_path)
