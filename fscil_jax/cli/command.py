"""What the commands share: their common flags, and the one place where a mistake becomes text."""

import io
import sys
from collections.abc import Callable
from typing import Any

import click

from fscil_jax.cli import tuning
from fscil_jax.core.errors import UserError
from fscil_jax.core.text import printable_lines

POSITIVE = click.IntRange(min=1)
_RESUMING = "run", "sweep", "search", "reproduce"

config_option = click.option(
    "--config",
    required=True,
    metavar="NAME[:key=value,...]",
    help="A shipped config, such as demo, folder, mini, cifar or cub, or a file. The keys are "
    "method, head, backbone and recipe.",
)
workdir_option = click.option(
    "--workdir", metavar="DIR", help="Its folder, local or gs://. By default one under runs/."
)
run_argument = click.argument("folder", metavar="RUN")
session_option = click.option(
    "--session", type=int, metavar="N", help="The session to load. By default the last."
)


class Command(click.Command):
    """Takes `--plugin`, and turns a `UserError` or a signal into a message and an exit status."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        text = "A Python file that registers your own parts. It may be repeated."
        self.params.append(click.Option(["--plugin"], multiple=True, metavar="FILE", help=text))

    def get_short_help_str(self, limit: int = 0) -> str:
        return super().get_short_help_str(limit=200)  # The whole first sentence.

    def invoke(self, context: click.Context) -> int:
        given = context.params
        tuning.tune(several_hosts=bool(given.get("multihost") or given.get("coordinator")))
        if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may be in any script.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            import jax

            import fscil_jax.plugins  # noqa: F401 (It registers the built-in parts.)
            from fscil_jax.core.registry import REGISTRY
            from fscil_jax.training import signals

            if given.get("jobs", 1) > 1 or given.get("slurm"):
                # The GPUs are the workers', even if a plug-in makes an array as it loads.
                jax.config.update("jax_platforms", "cpu")
            context.meta["plugins"] = given.pop("plugin")
            with signals.immediate():
                for file in context.meta["plugins"]:
                    REGISTRY.load(file)
                super().invoke(context)
        except KeyboardInterrupt as stop:
            resumes = " Repeat the command to resume." if self.name in _RESUMING else ""
            if given.get("slurm"):
                resumes += " Submitted jobs go on, until scancel ends them."
            print(f"\nStopped.{resumes}", file=sys.stderr)
            return 128 + getattr(stop, "number", 2)
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            return 0
        except (UserError, OSError) as error:
            print(printable_lines(f"fscil: error: {error}"), file=sys.stderr)
            return 1
        return 0


class CommandWithFields(Command):
    """Also takes `--config.FIELD=VALUE`, and passes those on as `overrides`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.epilog = "Set any field with --config.FIELD=VALUE, such as --config.train.epochs=5."

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        pending, others, overrides = list(arguments), [], {}
        while pending:
            if not (argument := pending.pop(0)).startswith("--config."):
                others.append(argument)
                continue
            field, equals, value = argument.removeprefix("--config.").partition("=")
            if not equals:  # The value follows, or else a bare flag means true.
                value = pending.pop(0) if pending and not pending[0].startswith("--") else "true"
            overrides[field] = value
        rest = super().parse_args(context, others)
        context.params["overrides"] = overrides
        return rest


def layout_options(**layouts: str) -> Callable[[Any], Any]:
    """A flag for each, of which only one may be given. They set `layout`, by default "text"."""

    def choose(context: click.Context, flag: click.Parameter, given: bool) -> None:
        if (earlier := context.params.setdefault("layout", "text")) != "text" and given:
            raise click.UsageError(f"--{earlier} and --{flag.name} do not go together.")
        if given:
            context.params["layout"] = flag.name

    def decorate(command: Any) -> Any:
        for name, text in reversed(layouts.items()):
            flag = {"is_flag": True, "expose_value": False, "callback": choose, "help": text}
            command = click.option(f"--{name}", **flag)(command)  # type: ignore[arg-type]
        return command

    return decorate
