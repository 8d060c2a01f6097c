"""The `fscil` command. Results go to stdout, and all else to stderr.

Each command imports the library in its body, so that `--help` does not wait for JAX.
"""

from collections.abc import Sequence

import click

from fscil_jax.cli import datasets, editing, predicting, results, running, sweeps

__all__ = ["fscil", "main"]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="fscil-jax", message="fscil-jax %(version)s")
def fscil() -> None:
    """Few-shot class-incremental learning in JAX."""


for _module in (running, sweeps, datasets, predicting, editing, results):
    for _command in _module.COMMANDS:
        fscil.add_command(_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        return fscil.main(arguments, "fscil", standalone_mode=False) or 0
    except click.ClickException as mistake:
        mistake.show()
        return mistake.exit_code
