"""Copy this checkout to every host of a Cloud TPU VM, install it, and start a run there.

    python launch/tpu.py my-tpu --zone=us-east5-b --dry-run -- \\
        --config=configs/mini.py --workdir=gs://bucket/runs/mini

What follows `--` goes to launch/run.py. After a preemption, repeat the command: the run resumes.
This script needs only Python and gcloud. docs/tpu.md has the details.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_SHIPPED = (
    "fscil_jax",
    "configs",
    "launch",
    "third_party",
    "pyproject.toml",
    "constraints.txt",
    "README.md",
    "LICENSE",
)
_BUNDLE = "fscil-jax.tar.gz"

# The VM images' own Python is older than JAX supports, so uv brings one.
_INSTALL = (
    f"mkdir -p fscil-jax && tar -xzf {_BUNDLE} -C fscil-jax && cd fscil-jax"
    " && python3 -m pip install --quiet --upgrade --target .uv uv"  # Ubuntu 24.04 refuses --user.
    " && .uv/bin/uv venv --allow-existing --python 3.11"
    " && sudo loginctl enable-linger $USER"  # Or logging out removes the workers' shared memory.
    " && .uv/bin/uv pip install --python .venv/bin/python -c constraints.txt -e '.[tpu]'"
)


def gcloud_commands(
    options: argparse.Namespace, run_arguments: list[str], bundle: Path
) -> list[list[str]]:
    def tpu_vm(*arguments: str) -> list[str]:
        project = [f"--project={options.project}"] if options.project else []
        return [
            "gcloud",
            "compute",
            "tpus",
            "tpu-vm",
            *arguments,
            f"--zone={options.zone}",
            *project,
        ]

    run = shlex.join([".venv/bin/python", "launch/run.py", "--multihost", *run_arguments])
    detached = f"cd fscil-jax && (nohup {run} >> run.log 2>&1 < /dev/null & echo $! > run.pid)"
    hardware = [f"--accelerator-type={options.create}", f"--version={options.version}"]
    create = [tpu_vm("create", options.name, *hardware, *["--spot"] * options.spot)]
    follow = "cd fscil-jax && tail -n 20 -F --pid=$(cat run.pid) run.log"
    return [
        # Copying to all workers needs the key in the agent. Fail here, before any billing.
        ["ssh-add", str(Path("~/.ssh/google_compute_engine").expanduser())],
        *(create if options.create else []),
        tpu_vm("scp", str(bundle), f"{options.name}:", "--worker=all"),
        tpu_vm("ssh", options.name, "--worker=all", f"--command={_INSTALL}"),
        tpu_vm("ssh", options.name, "--worker=all", f"--command={detached}"),
        tpu_vm("ssh", options.name, "--worker=all", f"--command={follow}"),
    ]


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", help="the TPU VM")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--create", metavar="TYPE", help="first create it, as v6e-8 for instance")
    parser.add_argument("--version", help="the runtime version to create it with")
    parser.add_argument("--spot", action="store_true", help="create it as a Spot VM")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and run none")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, run_arguments = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    if bool(options.create) != bool(options.version) or (options.spot and not options.create):
        parser.error("--create and --version go together, and --spot needs them")
    configs = [a.removeprefix("--config=") for a in run_arguments if a.startswith("--config=")]
    name = (
        configs[0].partition(":")[0].removeprefix("configs/").removesuffix(".py") if configs else ""
    )
    if "/" in name or not (_ROOT / "configs" / f"{name}.py").is_file():
        parser.error("give --config=... after --, naming a file in configs/: no other is copied")
    if not any(argument.startswith("--workdir=gs://") for argument in run_arguments):
        parser.error("give --workdir=gs://... after --: a preempted VM loses its disk")
    if not options.dry_run and not shutil.which("gcloud"):
        parser.error("gcloud is not installed; --dry-run prints the commands")
    return options, run_arguments


def main(arguments: list[str]) -> int:
    options, run_arguments = parse(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / _BUNDLE
        with tarfile.open(bundle, "w:gz") as archive:
            for name in _SHIPPED:
                archive.add(
                    _ROOT / name, name, filter=lambda f: None if "__pycache__" in f.name else f
                )
        for command in gcloud_commands(options, run_arguments, bundle):
            print(shlex.join(command), flush=True)
            if not options.dry_run and (status := subprocess.call(command)):
                return status
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("\nStopped watching. A run that has started goes on.")
