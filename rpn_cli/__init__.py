"""Train a Region Proposal Network, measure its recall and export its proposals."""

import importlib
from typing import TYPE_CHECKING, Any

from rpn_cli.errors import RpnError
from rpn_cli.version import __version__ as __version__

if TYPE_CHECKING:
    from rpn_cli.api.check import check
    from rpn_cli.api.convert import convert
    from rpn_cli.api.evaluate import evaluate
    from rpn_cli.api.export_proposals import export_proposals
    from rpn_cli.api.load import load
    from rpn_cli.api.train import train

__all__ = ["RpnError", "check", "convert", "evaluate", "export_proposals", "load", "train"]


def __getattr__(name: str) -> Any:
    """Import each API function on first use, so that those that do not need torch do not import it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"rpn_cli.api.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
