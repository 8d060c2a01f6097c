"""Copy this checkout to every host of a TPU slice, install it, and start a run there.

    python launch/tpu.py my-tpu --zone=us-east5-b --dry-run -- \\
        --config=configs/mini.py --workdir=gs://bucket/runs/mini

What follows `--` goes to launch/run.py. After a preemption, repeat the command: the run resumes.
This script needs only Python and gcloud. docs/hardware.md has the details.
"""

import argparse
import math
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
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
    " && sudo apt-get update -qq && sudo apt-get install -qq python3-pip"
    " && python3 -m pip install --quiet --upgrade --target .uv uv"  # Ubuntu 24.04 refuses --user.
    " && .uv/bin/uv venv --allow-existing --python 3.11"
    " && sudo loginctl enable-linger $USER"  # Or logging out removes the workers' shared memory.
    " && .uv/bin/uv pip install --python .venv/bin/python -c constraints.txt -e '.[tpu]'"
)
_FOLLOW = "cd fscil-jax && tail -n 20 -F --pid=$(cat run.pid) run.log && exit $(cat run.status)"

_IMAGE_FAMILIES = {
    "ct5p": "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
    "ct6e": "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
    "tpu7x": "ubuntu-accel-2404-amd64-tpu-tpu7x",
}
_MACHINE_TYPE = re.compile(r"(?P<series>\w+)-\w+-(?P<chips>\d+)t(-tpu)?")


def gcloud(options: argparse.Namespace, words: str, *arguments: str, read: bool = False) -> str:
    """Print and run one command of `gcloud compute`. With `read`, return what it prints."""
    command = ["gcloud", "compute", *words.split(), *arguments]
    if options.project:
        command.append(f"--project={options.project}")
    print(f"{shlex.join(command)}\n", end="", flush=True)  # In one write, as threads call this.
    if options.dry_run:
        return ""
    output = subprocess.PIPE if read else None
    return subprocess.run(command, check=True, stdout=output, text=True).stdout


def create(options: argparse.Namespace) -> None:
    """One VM or, for a slice, a managed group with its template and policy, all of one name."""
    name, zone, region = options.name, f"--zone={options.zone}", options.zone.rpartition("-")[0]
    machine = [
        f"--machine-type={options.create}",
        f"--image-family={options.image_family}",
        "--image-project=ubuntu-os-accelerator-images",
        "--maintenance-policy=TERMINATE",
        "--boot-disk-size=100GB",
        "--scopes=cloud-platform",  # By default a VM can only read from buckets.
    ]
    if options.spot:
        action = "STOP" if options.topology else "DELETE"  # A group allows only the first.
        machine += ["--provisioning-model=SPOT", f"--instance-termination-action={action}"]
    if not options.topology:
        gcloud(options, "instances create", name, zone, *machine)
        return
    gcloud(options, "instance-templates create", name, *machine)
    policy = "--type=high-throughput", f"--accelerator-topology={options.topology}"
    gcloud(options, "resource-policies create workload-policy", name, f"--region={region}", *policy)
    group = [
        f"--size={options.size}",
        f"--template={name}",
        f"--workload-policy=projects/{options.project}/regions/{region}/resourcePolicies/{name}",
        "--target-size-policy-mode=bulk",
        "--default-action-on-vm-failure=do-nothing",
    ]
    gcloud(options, "instance-groups managed create", name, zone, *group)
    gcloud(options, "instance-groups managed wait-until", name, zone, "--stable")


def find_hosts(options: argparse.Namespace) -> list[str]:
    if not options.topology:
        return [options.name]
    where = options.name, f"--zone={options.zone}"
    listed = gcloud(options, "instance-groups managed list-instances", *where, "--uri", read=True)
    if options.dry_run:
        return ["EACH_HOST"]
    if not listed.strip():
        sys.exit(f"The group {options.name} has no VMs.")
    return [address.rpartition("/")[2] for address in listed.split()]


def start_command(run_arguments: list[str]) -> str:
    """For a host's shell. The run outlives the connection, and leaves its exit status behind."""
    run = shlex.join([".venv/bin/python", "launch/run.py", *run_arguments])
    job = shlex.join(["nohup", "sh", "-c", f"{run}; echo $? > run.status"])
    return (
        "cd fscil-jax && echo 1 > run.status && touch run.log"
        f" && ({job} >> run.log 2>&1 < /dev/null & echo $! > run.pid)"
    )


def launch(options: argparse.Namespace, run_arguments: list[str], bundle: Path) -> None:
    if options.create:
        create(options)
    hosts, api, flags = find_hosts(options), "", [f"--zone={options.zone}"]
    if options.tpu_api:  # It reaches all hosts through one name.
        api, flags = "tpus tpu-vm", [*flags, "--worker=all"]
    if options.tpu_api or options.topology:
        run_arguments = ["--multihost", *run_arguments]
    patience = "--scp-flag=-oConnectionAttempts=120"  # A new VM takes a while to answer.
    for host in hosts:  # In turn, because the first copy may make gcloud's SSH key.
        gcloud(options, f"{api} scp", str(bundle), f"{host}:", *flags, patience)

    def ssh(host: str, command: str) -> None:
        gcloud(options, f"{api} ssh", host, *flags, f"--command={command}")

    with ThreadPoolExecutor(len(hosts)) as threads:
        for command in (_INSTALL, start_command(run_arguments), _FOLLOW):
            list(threads.map(ssh, hosts, [command] * len(hosts)))


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", help="the VM or, with --topology, the managed instance group")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--topology", help="of a slice with several hosts, such as 4x4")
    parser.add_argument("--create", metavar="TYPE", help="first create it, as ct6e-standard-4t")
    parser.add_argument("--image-family", help="to create it with; by default Google's for TYPE")
    parser.add_argument("--spot", action="store_true", help="create it from Spot VMs")
    parser.add_argument("--tpu-api", action="store_true", help="`gcloud compute tpus` created it")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and run none")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, run_arguments = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    if options.tpu_api and (options.create or options.topology):
        parser.error("--tpu-api reaches a TPU that exists, and takes no --create or --topology")
    if options.create:
        _settle_hardware(options, parser)
    elif options.spot or options.image_family:
        parser.error("--spot and --image-family need --create")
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


def _settle_hardware(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Fill in the image and the number of hosts, or refuse before anything is billed."""
    if not (machine := _MACHINE_TYPE.fullmatch(options.create)):
        parser.error("--create takes a machine type, such as ct6e-standard-8t or tpu7x-standard-4t")
    options.image_family = options.image_family or _IMAGE_FAMILIES.get(machine["series"])
    if not options.image_family:
        parser.error(f"give --image-family for {options.create}")
    if not options.topology:
        return
    if not (options.project and re.fullmatch(r"\d+(x\d+)+", options.topology)):
        parser.error("creating a slice needs --project, and a --topology such as 4x4")
    chips = math.prod(map(int, options.topology.split("x")))
    options.size, left_over = divmod(chips, int(machine["chips"]))
    if left_over or options.size < 2:
        parser.error(f"--topology={options.topology} is not several hosts of {options.create}")


def main(arguments: list[str]) -> int:
    options, run_arguments = parse(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / _BUNDLE
        with tarfile.open(bundle, "w:gz") as archive:
            for name in _SHIPPED:
                archive.add(
                    _ROOT / name, name, filter=lambda f: None if "__pycache__" in f.name else f
                )
        try:
            launch(options, run_arguments, bundle)
        except subprocess.CalledProcessError as error:
            return error.returncode
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("\nStopped watching. A run that has started goes on.")
