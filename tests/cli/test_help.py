import re

import pytest

from rpn_cli.cli.main import main
from tests.support import run_rpn


@pytest.mark.parametrize("name", main.commands)
def test_a_command_has_an_untruncated_summary_and_a_valid_example(name):
    command = main.commands[name]
    assert command.short_help in run_rpn("--help").stdout
    example = re.search(rf"Example:\s+rpn {name} (.*)", run_rpn(name, "--help").stdout)[1]
    assert set(re.findall(r"--[a-z-]+", example)) <= {flag for option in command.params for flag in option.opts}
