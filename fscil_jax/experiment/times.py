"""How long a run's sessions took, over however many commands."""

import math
import time

from fscil_jax.core.trees import Tree
from fscil_jax.experiment.initialisation import Initialisation, Work
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices

UNKNOWN = math.nan  # The time of work that a release before format 3 did.


class Stopwatch:
    def __init__(self) -> None:
        self._began = time.monotonic()

    def add(self, seconds: float) -> None:
        self._began -= seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began


class Times:
    """The contents of `times.json`, for a run whose newest checkpoint is of session `saved`."""

    def __init__(self, folder: RunFolder, saved: int) -> None:
        read = folder.read_times() if saved >= 0 else None
        stored = read or {"base_training": None, "sessions": []}
        unknown = [{"learning": UNKNOWN} for _ in range(saved + 1)]
        self.base_training: float | None = stored["base_training"]
        self.sessions: list[Tree] = (stored["sessions"] + unknown)[: saved + 1]
        self._folder = folder

    def add(self, seconds: float, initial: Initialisation) -> None:
        """Note that the next session took so long to learn."""
        if not self.sessions and (donor := initial.settings.init_from):
            self.base_training = (RunFolder(donor).read_times() or {}).get("base_training")
            if self.base_training is not None and initial.work is Work.TRAIN:
                self.base_training += seconds
        elif not self.sessions:
            self.base_training = seconds
        self.sessions.append({"learning": seconds, "testing": 0.0})

    def write(self) -> None:
        """A run whose times are known only in part has none."""
        if not any(math.isnan(session["learning"]) for session in self.sessions):
            times = {"base_training": self.base_training, "sessions": self.sessions}
            self._folder.write_times({"devices": devices.describe()} | times)
