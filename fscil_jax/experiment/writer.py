"""What a run writes as it goes. Every host calls it; one writes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from fscil_jax.config.settings import Settings
from fscil_jax.core.console import say
from fscil_jax.core.errors import UserError
from fscil_jax.experiment import tracking
from fscil_jax.experiment.times import UNKNOWN, Stopwatch
from fscil_jax.interface import Tree
from fscil_jax.storage import lock
from fscil_jax.storage.events import EventLog, event_log
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices
from fscil_jax.training.trainer import Observer, Snapshot


class RunWriter:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._events: EventLog | None = None
        self._logs: list[tracking.Log] = []
        self._check_lock: Callable[[], None] = lambda: None
        self._background = ThreadPoolExecutor(1, "snapshots")
        self._pending: Future[None] | None = None

    @contextmanager
    def claimed(self, inspect: Callable[[], None], settings: Settings) -> Iterator[None]:
        """Hold the folder, once `inspect` has accepted it under the lock."""
        with ExitStack() as stack:

            def claim() -> None:
                self.folder.create()
                self._check_lock = stack.enter_context(lock.held(self.folder.path))
                inspect()
                self._events = stack.enter_context(event_log(self.folder.path / "tensorboard"))
                self._logs = [self._events.write]
                if settings.wandb.project:
                    self._logs.append(
                        stack.enter_context(tracking.wandb_log(settings, self.folder))
                    )

            devices.on_primary(claim)
            stack.callback(self._settle)  # Before the lock is given up, whatever ends the run.
            yield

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
    """Keeps one session's training in the run folder. `accuracy` serves `train.watch`."""

    writer: RunWriter
    session: int
    accuracy: Callable[[Tree], float]
    stopwatch: Stopwatch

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
