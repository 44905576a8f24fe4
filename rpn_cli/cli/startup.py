"""Process-wide settings that make torch faster. Only the CLI applies them, since the API does not own its process."""

import atexit
import gc
import os
import sys
from pathlib import Path


def use_huge_pages() -> None:
    """Huge pages make allocating feature maps cheaper. Call this before importing torch, which reads the flag once."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # or torch would warn
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def import_torch() -> None:
    """Import torch and freeze its objects, which the garbage collector would spend a second traversing."""
    if "torch" in sys.modules:
        return
    use_huge_pages()
    gc.disable()
    try:
        import torchvision  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # triton's bindings report frozen objects as leaks
