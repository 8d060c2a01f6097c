"""The commands that train."""

from typing import Any

import click

from fscil_jax.cli.command import POSITIVE, CommandWithFields, config_option, workdir_option
from fscil_jax.core.errors import UserError
from fscil_jax.core.text import printable


@click.command(cls=CommandWithFields)
@config_option
@workdir_option
@click.option(
    "--multihost", is_flag=True, help="Let JAX find the hosts of a TPU slice or Slurm job."
)
@click.option("--coordinator", metavar="HOST:PORT", help="Or name host 0, with the next two flags.")
@click.option("--hosts", type=POSITIVE, metavar="N", help="How many hosts there are.")
@click.option("--host-id", type=int, metavar="I", help="Which one this is, from 0.")
def run(
    config: str,
    overrides: dict[str, str],
    workdir: str | None,
    multihost: bool,
    coordinator: str | None,
    hosts: int | None,
    host_id: int | None,
) -> None:
    """Train and test every session, and print a table. Repeating the command resumes the run.

    With several hosts, run the same command on each.
    """
    from fscil_jax.cli.printing import format_results
    from fscil_jax.config import read_config
    from fscil_jax.config.idle import refuse_idle_flags
    from fscil_jax.config.settings import Settings
    from fscil_jax.experiment import running
    from fscil_jax.training import devices, signals

    refuse_idle_flags(settings := Settings.of(fields := read_config(config, overrides)))
    named = (coordinator, hosts, host_id) != (None, None, None)
    if named and (coordinator is None or hosts is None or host_id not in range(hosts)):
        raise UserError(
            "--coordinator, --hosts and --host-id go together, with the id below the number of "
            "hosts."
        )
    devices.use_cpu_cores(max(1, settings.batch_divisor // (hosts or 1)))
    if multihost or named:
        devices.join_hosts(coordinator, hosts, host_id)
    with signals.immediate():  # Joining replaces the handler of SIGTERM.
        results = running.run(fields, workdir)
    if devices.is_primary():
        print(format_results(results))


@click.command(cls=CommandWithFields)
@config_option
@workdir_option
def check(config: str, overrides: dict[str, str], workdir: str | None) -> None:
    """Try a config on this machine for about a minute, before a long run. It writes no run."""
    from fscil_jax.config import read_config
    from fscil_jax.config.idle import refuse_idle_flags
    from fscil_jax.config.settings import Settings
    from fscil_jax.experiment import preflight
    from fscil_jax.training import devices

    refuse_idle_flags(settings := Settings.of(read_config(config, overrides)))
    devices.use_cpu_cores(settings.batch_divisor)
    for subject, found in preflight.findings(settings, workdir):
        print(f"{subject:15}{printable(found)}", flush=True)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ValueError(f"{text!r} is not like 0/4, with parts counted from 0")
    return int(index), int(count)


@click.command(cls=CommandWithFields)
@config_option
@workdir_option
@click.argument("axes", metavar="[AXIS]...", nargs=-1)
@click.option("--seeds", type=POSITIVE, default=1, metavar="N", help="Trainings of each cell.")
@click.option("--draws", type=POSITIVE, metavar="N", help="Draws of the shots for each training.")
@click.option("--shard", type=_shard, default="0/1", metavar="I/N", help="Run part I of N, from 0.")
def sweep(config: str, overrides: dict[str, str], **options: Any) -> None:
    """Run a grid of configs, or resume doing so, and print means with intervals.

    An AXIS is FIELD=A,B,... or a ready sweep: ablation, primitives, power, loss_weights, shots or
    draws.
    """
    import math

    from fscil_jax import analysis
    from fscil_jax.experiment.sweeps import grids
    from fscil_jax.training import devices

    cells = grids.make_cells(config, grids.parse_axes(options["axes"]), overrides, seeds=1, draws=1)
    devices.use_cpu_cores(math.gcd(*(cell.settings.batch_divisor for cell in cells)))
    if summary := analysis.sweep(config, fields=overrides, **options):
        print(summary)


@click.command(cls=CommandWithFields)
@click.argument("name")
def conform(name: str, overrides: dict[str, str]) -> None:
    """Test a registered part, such as a method or a head, against its contract."""
    from fscil_jax import testing

    findings = testing.examine(name, overrides)
    print("\n".join(map(str, findings)))
    if failed := [finding for finding in findings if finding.passed is False]:
        raise UserError(f"{name} fails {len(failed)} of {len(findings)} checks.")


COMMANDS = run, check, sweep, conform
