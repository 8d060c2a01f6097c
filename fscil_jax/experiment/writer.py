"""What a run writes as it goes. Every host calls it; one writes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from fscil_jax.config.settings import Settings
from fscil_jax.core.console import say
from fscil_jax.core.errors import UserError
from fscil_jax.experiment import tracking
from fscil_jax.experiment.times import UNKNOWN, Stopwatch
from fscil_jax.interface import Stage, Tree
from fscil_jax.storage import lock
from fscil_jax.storage.events import EventLog, event_log
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import Manifest
from fscil_jax.training import devices
from fscil_jax.training.trainer import Observer, Snapshot


class RunWriter(ExitStack):
    """On leaving it, whatever ends the run, the last write is finished and the folder given up."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self._events: EventLog | None = None
        self._logs: list[tracking.Log] = []
        self._check_lock: Callable[[], None] = lambda: None
        self._background = ThreadPoolExecutor(1, "snapshots")
        self._pending: Future[None] | None = None

    def claim(self, settings: Settings, new: Manifest | None) -> None:
        """Hold the folder, and begin a `new` run in it."""
        folder = self.folder

        def hold() -> None:
            folder.create()
            self._check_lock = self.enter_context(lock.held(folder.path))
            if new and folder.holds_work:
                raise UserError(f"Another command has just written to {folder}. Repeat this one.")
            if new:
                folder.begin(new)
            self._events = self.enter_context(event_log(folder.path / "tensorboard"))
            self._logs = [self._events.write]
            if settings.wandb.project:
                self._logs.append(self.enter_context(tracking.wandb_log(settings, folder)))

        devices.on_primary(hold)
        self.callback(self._settle)

    def commit(self, write: Callable[[], None]) -> None:
        def now() -> None:
            self._settle()
            self._checked(write)

        devices.on_primary(now)

    def commit_in_background(self, write: Callable[[], None]) -> None:
        """One write at a time. If it fails, the next commit or the end of the run says so."""

        def begin() -> None:
            self._settle()
            self._pending = self._background.submit(self._checked, write)

        devices.on_primary(begin)

    def _checked(self, write: Callable[[], None]) -> None:
        self._check_lock()
        write()
        if self._events:
            self._events.upload()

    def _settle(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def log(self, group: str, step: int, scalars: dict[str, float]) -> None:
        for log in self._logs:
            log(group, step, scalars)

    def check_same_everywhere(self, *position: int) -> None:
        if (devices.from_all_hosts(np.array([position])) != position).any():
            raise UserError(
                f"The hosts see different contents in {self.folder}. To resume, they must share "
                "the folder: use a gs:// path or a network disk."
            )


@dataclass(frozen=True)
class SessionObserver(Observer):
    """Keeps one session's training in the run folder.

    Attributes:
        accuracy: serves `train.watch`.
        open_folder: what is left to do before the first step.
    """

    writer: RunWriter
    session: int
    accuracy: Callable[[Tree], float]
    stopwatch: Stopwatch
    open_folder: Callable[[], None]

    def start(self, stage: Stage, snapshot: Snapshot) -> None:
        self.open_folder()

    def resume(self) -> Snapshot | None:
        newest = self.writer.folder.newest_snapshot(self.session)
        (_, stage, step), tree = newest or ((0, 0, 0), {})
        self.writer.check_same_everywhere(stage, step)
        if not tree:
            return None
        say(f"Resuming session {self.session} at step {step}.")
        self.stopwatch.add(float(tree.get("seconds", UNKNOWN)))
        optimiser = tree.get("optimiser", {})
        return Snapshot(
            stage, step, tree["params"], [optimiser[name] for name in sorted(optimiser)]
        )

    def save(self, snapshot: Snapshot) -> None:
        optimiser = {f"leaf_{index:05d}": leaf for index, leaf in enumerate(snapshot.optimiser)}
        tree = {
            "params": snapshot.params,
            "optimiser": optimiser,
            "seconds": self.stopwatch.seconds,
        }
        position = self.session, snapshot.stage, snapshot.step
        self.writer.commit_in_background(partial(self.writer.folder.save_snapshot, position, tree))

    def log(self, stage: str | None, step: int, scalars: dict[str, float]) -> None:
        group = f"train_session_{self.session}"
        self.writer.log(f"{group}_{stage}" if stage else group, step, scalars)

    def watch(self, step: int, params: Tree) -> None:
        accuracy = self.accuracy(params)
        say(
            f"Step {step}: {accuracy:.2f} % (for watching only; "
            "the last epoch is always the one kept)"
        )
        self.writer.log(f"watch_session_{self.session}", step, {"accuracy": accuracy})
