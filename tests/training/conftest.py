import pytest


@pytest.fixture(autouse=True)
def skip_curves(monkeypatch):
    """Plotting takes a quarter of a short run's time. The `trained` fixture still plots, and its curves are tested."""
    monkeypatch.setattr("rpn_cli.api.train.plot_curves", lambda *_: None)


@pytest.fixture(scope="session")
def tiny():
    """Like `small`, with a backbone of under 1M parameters, for tests that write many checkpoints."""
    settings = "--recipe fpn --set pyramid_width=16 --set samples=32 --set precision=float32"
    return ["--backbone test_resnet --weights none --size 64 --device cpu", settings]
