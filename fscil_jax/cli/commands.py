"""What each command of `fscil` does. Results go to stdout, and all else to stderr."""

import json
import math
from pathlib import Path
from typing import Any

from etils import epath

from fscil_jax import machine, paths
from fscil_jax.cli import printing, survey
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.console import say, warn
from fscil_jax.data import inspection
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.images import ImageLike
from fscil_jax.data.plan import make_plan
from fscil_jax.data.sources import opening, roles, tree
from fscil_jax.data.sources.layout import Layout
from fscil_jax.errors import UserError
from fscil_jax.experiment import loop, preflight
from fscil_jax.experiment.identity import default_folder
from fscil_jax.learner.learner import load
from fscil_jax.paths import expanded
from fscil_jax.registry import REGISTRY
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.text import printable
from fscil_jax.training import devices, signals

stoppable = signals.immediate


def load_plugins(files: list[str]) -> None:
    for file in files:
        REGISTRY.load(file)


def run(
    config: str,
    overrides: dict[str, str],
    workdir: str | None,
    multihost: bool,
    coordinator: str | None,
    hosts: int | None,
    host_id: int | None,
) -> None:
    fields = read_config(config, overrides)
    settings = Settings.of(fields)
    for caveat in settings.without_effect(overrides):
        warn(caveat)
    batch_size = math.gcd(*settings.batch_sizes().values()) or 128
    named = (coordinator, hosts, host_id) != (None, None, None)
    if named and (coordinator is None or hosts is None or host_id not in range(hosts)):
        raise UserError(
            "--coordinator, --hosts and --host-id go together, with the id below the number of "
            "hosts."
        )
    devices.use_cpu_cores(max(1, batch_size // (hosts or 1)))
    if multihost or named:
        devices.join_hosts(coordinator, hosts, host_id)
    with stoppable():  # Joining replaces the handler of SIGTERM.
        results = loop.run(fields, workdir)
    if devices.is_primary():
        print(printing.format_results(results))


def check(config: str, overrides: dict[str, str], workdir: str | None) -> None:
    settings = Settings.of(read_config(config, overrides))
    devices.use_cpu_cores(math.gcd(*settings.batch_sizes().values()) or 128)
    for subject, found in preflight.findings(
        settings, RunFolder(workdir) if workdir else default_folder(settings)
    ):
        print(f"{subject:15}{printable(found)}", flush=True)


def predict(folder: str, images: list[str], top: int, layout: str, session: int | None) -> None:
    files = [path for given in images for path in _files_of(given)]
    devices.use_cpu_cores(min(len(files), 8))
    learner = load(folder, session)
    faults = inspection.unreadable(Examples.of(Listed(files), [0] * len(files), files))
    good = [file for position, file in enumerate(files) if position not in faults]
    ranked = printing.rank(good, learner.scores(good), learner.class_names, top)
    print(printing.format_predictions(ranked, layout) if good else "", end="")
    if faults:
        say("\n".join(faults.values()))
        raise UserError(f"Images that could not be read: {len(faults):,} of {len(files):,}.")


def data(
    path: str | None, config: str, overrides: dict[str, str], opening: bool, sheet: str | None
) -> None:
    if sheet:
        _check_new_file(sheet, "--sheet", ".png")
    settings = Settings.of(read_config(config, overrides | ({"data.path": path} if path else {})))
    plan = make_plan(settings.data, settings.protocol, settings.shot_seed)
    print((found := survey.survey(plan, opening=opening)).text)
    survey.draw_sheet(plan, file := Path(sheet or machine.cache_folder() / "contact-sheet.png"))
    print(f"\nContact sheet: {file}")
    if found.faults:
        raise UserError("A run would stop at the unreadable images. Replace or remove them.")


def add(folder: str, shots: str, out: str, session: int | None) -> None:
    RunFolder(out).check_vacant()
    paths.check_writable(out)
    new_classes = _class_images(expanded(shots))
    learner = load(folder, session).add_classes(new_classes)
    learner.save(out)
    added = ", ".join(f"{name} ({len(images)})" for name, images in new_classes.items())
    say(
        f"Added, with their numbers of images: {added}. "
        f"{out} knows {len(learner.class_names)} classes."
    )


def explain(
    folder: str,
    image: str,
    class_name: str | None,
    top: int,
    out: str | None,
    as_json: bool,
    session: int | None,
) -> None:
    if out:
        _check_new_file(out, "--out", ".png", ".pdf")
    why = load(folder, session).explain(image, class_name)
    if out:
        from fscil_jax import analysis  # matplotlib is slow to import.

        Path(out).parent.mkdir(parents=True, exist_ok=True)
        analysis.plot(why).savefig(out, dpi=200)
    print(json.dumps(why.to_json(), indent=1) if as_json else printing.format_explanation(why, top))


def report(
    folders: list[str],
    out: str | None,
    data: str | None,
    export: str | None,
    studies: bool,
    session: int | None,
) -> None:
    from fscil_jax import analysis

    if data and not paths.locate(data).exists():
        raise UserError(f"There is no {data}.")
    devices.use_cpu_cores(8)
    runs = [analysis.Run(folder, session=session, data=data) for folder in folders]
    print(analysis.report(*runs, out=out, export=export, studies=studies))


def sweep(config: str, overrides: dict[str, str], **options: Any) -> None:
    from fscil_jax import analysis
    from fscil_jax.analysis.sweeps import grids

    grid = grids.parse_axes(options["axes"])
    cells = grids.make_cells(config, grid, overrides, seeds=1, draws=1)
    sizes = (size for cell in cells for size in cell.settings.batch_sizes().values())
    devices.use_cpu_cores(math.gcd(*sizes) or 128)
    if summary := analysis.sweep(config, fields=overrides, **options):
        print(summary)


def compare(folders: list[str]) -> None:
    runs = {}
    for name in folders:
        manifest, results = RunFolder(name).read_manifest(), RunFolder(name).read_results()
        if manifest.extended:
            raise UserError(f"{name} is a saved learner, which has no test results to compare.")
        if not results or len(results["sessions"]) < len(manifest.sessions):
            raise UserError(
                f"{name} has not been tested on every session, so it has nothing to compare."
            )
        runs[name] = results
    print(printing.format_comparison(runs))


def prepare(source: str, out: str, overrides: dict[str, str]) -> None:
    from fscil_jax.data.sources import records  # TFDS is slow to import.

    by_name = source in REGISTRY.parts("data source") and not Path(source).exists()
    data = Settings.of(
        read_config("folder", overrides | {"data.name" if by_name else "data.path": source})
    ).data
    paths.check_writable(out)
    records.write(opening.open_dataset(data), paths.locate(out))
    say(f"Prepared. Use it with --config.data.path={out}")


def conform(name: str, overrides: dict[str, str]) -> None:
    from fscil_jax import testing

    findings = testing.examine(name, overrides)
    print("\n".join(map(str, findings)))
    if failed := [finding for finding in findings if finding.passed is False]:
        raise UserError(f"{name} fails {len(failed)} of {len(findings)} checks.")


def _check_new_file(path: str, flag: str, *suffixes: str) -> None:
    # Never over a file that exists, which could be one of the photos.
    if Path(path).suffix.lower() not in suffixes or Path(path).exists():
        raise UserError(
            f"{flag} must name a new {' or '.join(suffixes)} file, which {path} is not."
        )
    paths.check_writable(path)


def _files_of(path: str) -> list[str]:
    return list(map(str, tree.images_below(Path(path)))) if Path(path).is_dir() else [path]


def _class_images(path: Path) -> dict[str, list[ImageLike]]:
    if not path.exists():
        raise UserError(
            f"There is no {path}. Name a folder that holds one folder of images a new class."
        )
    root = tree.scan(path) if path.is_dir() else tree.Folder(str(path))
    # A stray picture beside several fuller class folders does not make them one class.
    stray = len(root.children) > 1 and len(root.images) < min(c.count() for c in root.children)
    listed = any(tree.suffix(name) in (".csv", ".jsonl") for name in root.others)
    if root.images and not (stray or listed or any(roles.plain(c.name) for c in root.children)):
        return {path.resolve().name: list(tree.images_below(path))}
    mixed = any(child.images and child.children for child in root.children)
    dataset = opening.read(epath.Path(path), Layout(class_depth=1 if mixed else "auto"))
    if dataset.test is not None:
        warn(f"Learning from the training images in {path}, and not from its test images.")
    train = dataset.train.in_order()
    source = train.source
    image = source.items.__getitem__ if isinstance(source, Listed) else source.open
    return {
        dataset.class_names[label]: [image(row) for row in train.rows[positions]]
        for label, positions in train.positions_by_class().items()
    }
