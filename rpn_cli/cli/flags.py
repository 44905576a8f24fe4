"""Rewriting the Python keywords in the API's messages as command-line flags."""

import re

import click

_SETTING = re.compile(r"`([a-z_]+)(?:=([^`]+))?`")
_PAIR = re.compile(r"""["'](\w+)["']: ["']?([^"',}]+)""")


def replace_keywords_with_flags(message: str) -> str:
    """`resume=True` becomes --resume, `lr` --lr, and `flip=False` or `settings={"flip": False}` --set flip=false."""
    return _SETTING.sub(_format_flag, message)


def _format_flag(match: re.Match[str]) -> str:
    from rpn_cli.recipe.overrides import SETTINGS

    name, value = match[1], (match[2] or "").strip("\"'")
    if name == "settings":
        return " ".join(_format_set_option(*pair) for pair in _PAIR.findall(value)) or "--set"
    flag = f"--{name.replace('_', '-')}"
    if flag in _list_flags(invoked_only=True) or (name not in SETTINGS and flag in _list_flags(invoked_only=False)):
        return flag if value in ("", "True") else f"{flag} {value}"
    if name in SETTINGS:
        return _format_set_option(name, value) if value else name
    return match[0]


def _format_set_option(name: str, value: str) -> str:
    return f"--set {name}={value.lower() if value in ('True', 'False') else value}"


def _list_flags(invoked_only: bool) -> set[str]:
    """The flags of the invoked command if `invoked_only`, else those of all commands."""
    context = click.get_current_context(silent=True)
    root = context and context.find_root()
    if not root or not isinstance(root.command, click.Group):
        return set()
    commands = [
        command
        for name, command in root.command.commands.items()
        if not invoked_only or name == root.invoked_subcommand
    ]
    return {flag for command in commands for option in command.params for flag in option.opts}
