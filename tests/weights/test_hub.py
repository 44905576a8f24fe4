"""`hf://` models, from a mock of the hub on this machine."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import rpn_cli
from rpn_cli.weights.model import create_network
from rpn_cli.weights.pretrained import load_backbone_weights, pin_backbone_settings
from rpn_cli.weights.sources import find_model_file
from tests.support import create_small_recipe, get_error_line, run_rpn


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path / "repository"` as me/rpn. Set `outage` to make it fail; `paths` records each request."""
    directory, stopped = tmp_path / "repository", threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.paths.append(self.path)
            if server.outage in ("timeout", "disconnect"):
                stopped.wait(30 if server.outage == "timeout" else 0)
                return b""
            if server.outage:
                self.send_response(server.outage)
                self.end_headers()
                return b""
            repository, _, rest = self.path.partition("/resolve/")
            file = directory / rest.partition("/")[2]
            error = "RepoNotFound" if not repository.endswith("/me/rpn") else "" if file.is_file() else "EntryNotFound"
            content = b"" if error else file.read_bytes()
            self.send_response(404 if error else 200)
            headers = {"X-Repo-Commit": server.commit, "ETag": hashlib.sha256(content).hexdigest()}
            for name, value in (headers | {"Content-Length": len(content), "X-Error-Code": error}).items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.outage, server.paths, server.commit = None, [], "a" * 40
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            assert huggingface_hub.hf_hub_url("me/rpn", "file").startswith(address), "it would ask the real hub"
            yield server
        finally:
            stopped.set()
            server.shutdown()


@pytest.fixture
def hub(server, tmp_path):
    """The directory that the repository me/rpn serves."""
    (tmp_path / "repository").mkdir()
    return tmp_path / "repository"


def test_a_published_model_works_wherever_a_model_does(hub, save_model, shapes, tmp_path, monkeypatch):
    categories = ("cat", "```\n<script>alert(1)</script>")
    run_rpn(
        "convert", save_model(categories=categories), "--out", hub / "model.safetensors", "--card", hub / "README.md"
    )
    card = huggingface_hub.ModelCard.load(hub / "README.md")
    assert card.data.library_name == "rpn-cli" and "````text\ncat\n```\n<script>alert(1)</script>\n````" in card.text

    assert rpn_cli.load("hf://me/rpn").categories == categories
    assert "AR" in run_rpn("eval-recall", shapes, "--model hf://me/rpn@v1 --limit 1").stdout
    run_rpn("train", shapes, "--init-from hf://me/rpn --steps 1 --workers 0 --device cpu --out", tmp_path / "run")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run_rpn("export-proposals", shapes, "--model hf://me/rpn --limit 1 --out", tmp_path / "boxes.json")
    assert "Cannot download hf://me/other" in get_error_line("eval-recall", shapes, "--model hf://me/other")


def test_a_checkpoint_on_the_hub_brings_its_config(hub, save_model):
    rpn_cli.convert(save_model(anchor_ratios=(0.3,)), out=hub / "d2" / "rpn.pth", to="detectron2")
    torch.save(torch.load(hub / "d2" / "rpn.pth")["model"], hub / "d2" / "rpn.pth")
    assert rpn_cli.load("hf://me/rpn/d2/rpn.pth").recipe.anchor_ratios == (0.3,)


@pytest.mark.parametrize(
    ("name", "message"),
    [("hf://me/absent", "has no me/absent"), ("hf://me/rpn", "has no model.safetensors"), ("hf://me", "is not hf://")],
)
def test_a_model_that_is_not_there_is_named(name, message, hub):
    with pytest.raises(rpn_cli.RpnError, match=message):
        rpn_cli.load(name)


@pytest.mark.parametrize("outage", ["timeout", "disconnect", 503, 429, 200])
@pytest.mark.parametrize(("file_name", "suffix"), [("last.safetensors", ""), ("rpn.pth", "@v1/rpn.pth")])
def test_a_cached_model_needs_one_request_during_an_outage(outage, file_name, suffix, server, hub, monkeypatch):
    monkeypatch.setattr("rpn_cli.weights.hub.PROBE_TIMEOUT_SECONDS", 0.3)
    (hub / file_name).write_text("weights")
    expected = find_model_file(f"hf://me/rpn{suffix}")
    server.outage, server.paths, start = outage, [], time.monotonic()
    assert find_model_file(f"hf://me/rpn{suffix}") == expected
    assert time.monotonic() - start < 5 and len(server.paths) <= 1


def test_a_cached_model_is_updated_while_the_hub_responds(server, hub):
    for digit in "12":
        server.commit = digit * 40
        (hub / "best.safetensors").write_text(digit)
        assert find_model_file("hf://me/rpn").read_text() == digit


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [
        ("hf://models/me/rpn", "/me/rpn/resolve/main/model.safetensors"),
        (Path("hf://me/rpn@refs/pr/3"), "/me/rpn/resolve/refs%2Fpr%2F3/model.safetensors"),
        ("hf://me/rpn@new%2Fhead/run", "/me/rpn/resolve/new%2Fhead/run/best.safetensors"),
        ("hf://datasets/me/rpn/run/best.safetensors", "/datasets/me/rpn/resolve/main/run/best.safetensors"),
        ("https://huggingface.co/me/rpn/blob/v1/run/best.safetensors", "/me/rpn/resolve/v1/run/best.safetensors"),
    ],
)
def test_each_uri_form_requests_its_file(name, expected_path, server, hub):
    (hub / "run").mkdir()
    for file_name in ("model.safetensors", "run/best.safetensors"):
        (hub / file_name).write_text(file_name)
    assert expected_path.endswith(find_model_file(name).read_text()) and server.paths[-1] == expected_path


@pytest.mark.parametrize(("weights", "file_name"), [("me/rpn", "model.safetensors"), ("hf://me/rpn@v1/a.pth", "a.pth")])
def test_a_cached_backbone_needs_no_request(weights, file_name, server, hub, backbone_weights):
    (hub / file_name).write_bytes(backbone_weights.read_bytes())
    (hub / "config.json").write_text(json.dumps({"architecture": "resnet18", "mean": [0.2] * 3, "std": [1] * 3}))
    expected = torch.load(backbone_weights)["conv1.weight"]
    for outage in (None, "timeout"):
        server.outage, server.paths = outage, []
        network = create_network(pin_backbone_settings(create_small_recipe(weights=weights), {}))
        load_backbone_weights(network)
        assert network.recipe.pixel_mean == (51, 51, 51) and network.backbone.conv1.weight.equal(expected)
    assert not server.paths


def test_weights_in_timms_table_need_no_config(server):
    assert pin_backbone_settings(create_small_recipe(weights="timm/resnet18.a1_in1k"), {}).pixel_mean == (
        123.675,
        116.28,
        103.53,
    )
    assert not server.paths
