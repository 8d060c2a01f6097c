"""The `fscil` command."""

from fscil_jax.cli.arguments import main

__all__ = ["main"]
