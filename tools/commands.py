"""The command reference, from the commands' docstrings and flags. The site's build calls it."""

import inspect
from typing import Any

import click

from fscil_jax.cli import fscil
from fscil_jax.core.text import as_markdown


def define_env(env: Any) -> None:
    """Zensical calls this, to learn which functions a page may call."""
    env.macro(command_reference)


def command_reference() -> str:
    return "\n\n".join(map(_section, fscil.commands.values()))


def _section(command: click.Command) -> str:
    context = click.Context(command)
    usage = " ".join(["fscil", str(command.name), *command.collect_usage_pieces(context)])
    options = (flag for flag in command.params if isinstance(flag, click.Option))
    records = filter(None, (flag.get_help_record(context) for flag in options))
    flags = as_markdown(
        ["Flag", "Meaning"], [[f"`{name}`", text] for name, text in records], "left"
    )
    parts = f"## {command.name}", f"`{usage}`", inspect.cleandoc(command.help or ""), flags
    return "\n\n".join([*parts, command.epilog or ""])
