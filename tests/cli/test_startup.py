import subprocess
import sys


def test_import_torch_freezes_its_objects_and_enables_garbage_collection():
    code = """
import gc, sys, weakref
from rpn_cli.cli.startup import import_torch

import_torch()
assert gc.isenabled() and gc.get_freeze_count() > 100_000
cycle = [sys.modules["torch"].ones(1)]
cycle.append(cycle)
tensor = weakref.ref(cycle[0])
del cycle
more = [[] for _ in range(10_000)]
assert tensor() is None
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_process_exits_without_a_leak_report():
    code = "from rpn_cli.cli.startup import import_torch; import_torch()"
    assert subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stderr == ""
