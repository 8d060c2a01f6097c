"""The commands that train."""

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
    for subject, found, _ in preflight.findings(settings, workdir):
        print(f"{subject:15}{printable(found)}", flush=True)


@click.command(cls=CommandWithFields)
@click.argument("name")
def conform(name: str, overrides: dict[str, str]) -> None:
    """Test a registered part, such as a method or a head, against its contract."""
    from fscil_jax import testing

    findings = testing.examine(name, overrides)
    print("\n".join(map(str, findings)))
    if failed := [finding for finding in findings if finding.passed is False]:
        raise UserError(f"{name} fails {len(failed)} of {len(findings)} checks.")


COMMANDS = run, check, conform
