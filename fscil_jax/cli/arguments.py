"""The `fscil` command's arguments, and its one place for turning a mistake into a message."""

import argparse
import io
import sys
from collections.abc import Sequence

from fscil_jax.cli import tuning
from fscil_jax.errors import UserError
from fscil_jax.text import printable_lines


def main(arguments: Sequence[str] | None = None) -> int:
    arguments, overrides = _split_overrides(sys.argv[1:] if arguments is None else arguments)
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    command, plugins = options.pop("command"), options.pop("plugins")
    trains = command in ("run", "sweep")
    if trains or command in ("check", "conform", "data", "prepare"):
        options["overrides"] = overrides
    elif overrides:
        parser.error(f"`fscil {command}` takes no --config.{next(iter(overrides))}")
    tuning.tune(several_hosts=bool(options.get("multihost") or options.get("coordinator")))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may be in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from fscil_jax.cli import commands, learners  # --help should not wait for JAX.

        with commands.stoppable():
            commands.load_plugins(plugins)
            (vars(commands) | vars(learners))[command](**options)
    except KeyboardInterrupt as stop:
        print("\nStopped." + " Repeat the command to resume." * trains, file=sys.stderr)
        return 128 + getattr(stop, "number", 2)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return 0
    except (UserError, OSError) as error:
        print(printable_lines(f"fscil: error: {error}"), file=sys.stderr)
        return 1
    return 0


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Take out `--config.FIELD=VALUE` and `--config.FIELD VALUE`. A bare flag means true."""
    pending, others, overrides = list(arguments), [], {}
    while pending:
        argument = pending.pop(0)
        if not argument.startswith("--config."):
            others.append(argument)
            continue
        field, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals:
            value = pending.pop(0) if pending and not pending[0].startswith("--") else "true"
        overrides[field] = value
    return others, overrides


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0/4, with parts counted from 0")
    return int(index), int(count)


def _add_config(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--config",
        required=True,
        metavar="NAME[:key=value,...]",
        help="demo, folder, mini, mini_cpu, cifar, cifar_cpu, cub, cub_many, imagenet_subset "
        "or a file; the keys are method, head, backbone and recipe",
    )
    command.add_argument(
        "--workdir", metavar="DIR", help="its folder, local or gs:// (default: under runs/)"
    )


def _add_layouts(command: argparse.ArgumentParser, **layouts: str) -> None:
    group = command.add_mutually_exclusive_group()
    for name, text in layouts.items():
        group.add_argument(
            f"--{name}",
            dest="layout",
            action="store_const",
            const=name,
            default="text",
            help=f"print {text}",
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fscil", description="Few-shot class-incremental learning in JAX."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        added.add_argument(
            "--plugin",
            dest="plugins",
            action="append",
            default=[],
            metavar="FILE",
            help="a Python file that registers your own parts; may be repeated",
        )
        return added

    run = command(
        "run",
        "Train and test every session, or resume doing so.",
        "Set any field with --config.FIELD=VALUE, such as --config.train.epochs=5.",
    )
    _add_config(run)
    hosts = run.add_argument_group("several hosts", "Run the same command on each.")
    hosts.add_argument(
        "--multihost",
        action="store_true",
        help="let JAX find the hosts of a Cloud TPU slice or a Slurm job",
    )
    hosts.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="or name host 0's address, with the next two flags",
    )
    hosts.add_argument("--hosts", type=_positive, metavar="N", help="how many hosts there are")
    hosts.add_argument("--host-id", type=int, metavar="I", help="which one this is, from 0")

    check = command(
        "check",
        "Try a config on this machine for about a minute, before a long run.",
        "It takes the flags of `fscil run`, and writes no run.",
    )
    _add_config(check)

    data = command(
        "data",
        "Show how a data set will be read, before any training.",
        "State its layout with --config.data.FIELD=VALUE, and the protocol with "
        "--config.protocol.FIELD=VALUE.",
    )
    data.add_argument("path", metavar="PATH", nargs="?", help="what data.path takes")
    data.add_argument("--config", default="folder", metavar="NAME", help="default: folder")
    data.add_argument(
        "--open",
        dest="opening",
        action="store_true",
        help="decode and compare every image that a run would use",
    )
    data.add_argument(
        "--sheet",
        metavar="FILE",
        help="a new PNG file for the contact sheet (default: in the cache folder)",
    )

    predict = command("predict", "Classify images with a saved run.")
    predict.add_argument("folder", metavar="RUN")
    predict.add_argument(
        "images", metavar="IMAGE", nargs="+", help="image files, or folders of them"
    )
    predict.add_argument(
        "--top",
        type=_positive,
        default=5,
        metavar="K",
        help="classes to list for each image (default: 5)",
    )
    _add_layouts(
        predict,
        csv="rows of image, rank, class and score",
        json="a list of {image, predictions: [{class, score}]}",
    )
    predict.add_argument("--probabilities", action="store_true", help="print these, and not scores")
    predict.add_argument(
        "--or-none", action="store_true", help="list no class for an image that fits none well"
    )

    embed = command("embed", "Save images' pooled features, and print the images in their order.")
    embed.add_argument("folder", metavar="RUN")
    embed.add_argument("images", metavar="IMAGE", nargs="+", help="image files, or folders of them")
    embed.add_argument("--out", required=True, metavar="FILE", help="a new .npy file")

    add = command("add", "Teach a saved run new classes, and save the result as a new one.")
    add.add_argument("folder", metavar="RUN")
    add.add_argument(
        "shots",
        metavar="FOLDER",
        help="class folders, one class's folder, or a CSV of paths and labels",
    )
    add.add_argument(
        "--extend", action="store_true", help="give a class that it knows these images too"
    )

    remove = command("remove", "Take classes out of a saved run, and save the result as a new one.")
    remove.add_argument("folder", metavar="RUN")
    remove.add_argument("names", metavar="CLASS", nargs="+")

    calibrate = command("calibrate", "Fit a saved run's probabilities to images it has never seen.")
    calibrate.add_argument("folder", metavar="RUN")
    calibrate.add_argument("held_out", metavar="FOLDER", help="class folders, or a CSV")
    for saves_anew in (add, remove, calibrate):
        saves_anew.add_argument("--out", required=True, metavar="NEW", help="a new folder")

    export = command("export", "Write a model that runs without this package.")
    export.add_argument("folder", metavar="RUN")
    export.add_argument(
        "--out", required=True, metavar="FILE", help="a new .jaxexport or .onnx file"
    )

    explain = command("explain", "Take an image's score apart by patch and by primitive.")
    explain.add_argument("folder", metavar="RUN")
    explain.add_argument("image", metavar="IMAGE")
    explain.add_argument(
        "--class", dest="class_name", metavar="NAME", help="default: the predicted class"
    )
    explain.add_argument(
        "--top", type=_positive, default=5, metavar="K", help="primitives to list (default: 5)"
    )
    explain.add_argument("--out", metavar="FILE", help="draw the heat map in a new PNG or PDF file")
    explain.add_argument("--json", dest="as_json", action="store_true", help="print it all as JSON")

    report = command("report", "Write one self-contained HTML page about some runs.")
    report.add_argument("folders", metavar="RUN", nargs="+")
    report.add_argument("--out", metavar="FILE", help="default: report.html in the first run")
    report.add_argument("--data", metavar="PATH", help="where the data is now, if it has moved")
    report.add_argument(
        "--export", metavar="DIR", help="also write figures as PDF and PNG, tables as CSV and LaTeX"
    )
    report.add_argument(
        "--studies",
        action="store_true",
        help="add the slow studies: top patches, replaced primitives and other set scores",
    )
    for loads_a_run in (predict, embed, add, remove, calibrate, export, explain, report):
        loads_a_run.add_argument(
            "--session", type=int, metavar="N", help="the session to load (default: the last)"
        )

    compare = command("compare", "List runs side by side, and say if their splits differ.")
    compare.add_argument("folders", metavar="RUN", nargs="+")

    table = command("table", "Print a paper's table: a row a method, and a column a session.")
    table.add_argument("folders", metavar="RUN_OR_SWEEP", nargs="+")
    _add_layouts(
        table, latex="a booktabs table", markdown="a Markdown table", csv="numbers in full"
    )
    table.add_argument(
        "--published", nargs="*", metavar="METHOD", help="add the papers' rows: these, or all"
    )
    table.add_argument("--baseline", metavar="ROW", help="add paired differences from this row")

    sweep = command(
        "sweep",
        "Run a grid of configs, or resume doing so, and give means with intervals.",
        "Set a field for every run with --config.FIELD=VALUE.",
    )
    _add_config(sweep)
    sweep.add_argument(
        "axes",
        metavar="AXIS",
        nargs="*",
        help="FIELD=A,B,... or a ready sweep: ablation, primitives, power, loss_weights, shots "
        "or draws",
    )
    sweep.add_argument(
        "--seeds", type=_positive, default=1, metavar="N", help="trainings of each cell"
    )
    sweep.add_argument("--draws", type=_positive, metavar="N", help="draws of the shots for each")
    sweep.add_argument(
        "--shard", type=_shard, default=(0, 1), metavar="I/N", help="run part I of N, from 0"
    )

    prepare = command(
        "prepare", "Copy a data set into TFDS ArrayRecord files, to use as data.path."
    )
    prepare.add_argument(
        "source",
        metavar="SOURCE",
        help="what data.path takes, or the name of a data source, such as cifar100",
    )
    prepare.add_argument("--out", required=True, metavar="DIR", help="a new folder, local or gs://")

    conform = command(
        "conform",
        "Test a method, head, backbone, augmentation or data source against its contract.",
        "Set any field with --config.FIELD=VALUE.",
    )
    conform.add_argument("name", metavar="NAME", help="as it was registered")
    return parser
