"""The loop over sessions: learn, save, test."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool

from fscil_jax.core import console
from fscil_jax.data.dataset import Examples
from fscil_jax.data.held_out import HeldOut
from fscil_jax.data.protocol import Task
from fscil_jax.experiment import initialisation, self_calibration
from fscil_jax.experiment.evaluation import Evaluation, Evaluator
from fscil_jax.experiment.initialisation import Work
from fscil_jax.experiment.times import Stopwatch, Times
from fscil_jax.experiment.writer import RunWriter, SessionObserver
from fscil_jax.interface import Session, Tree
from fscil_jax.learner.model import Model
from fscil_jax.learner.seen import digests
from fscil_jax.storage.run_folder import Manifest, RunFolder, Seen, assemble_results
from fscil_jax.training import devices, partition


@dataclass(frozen=True)
class Experiment:
    model: Model
    tasks: list[Task]
    evaluate: Evaluator
    writer: RunWriter
    manifest: Manifest

    def finish(
        self, initial: initialisation.Initialisation, saved: int, tested: list[Tree]
    ) -> Tree:
        """Carry on from the checkpoint of session `saved` and the results so far."""
        folder, tested = self.writer.folder, tested[: max(saved, 0)]
        self.writer.commit(self._record_images)
        times = Times(folder, saved)
        sessions = self._sessions(initial, saved, len(tested), times)
        for index, (figures, collapsed), seconds in self._tested(sessions):
            tested.append(figures)
            times.sessions[index]["testing"] = seconds
            self.writer.commit(times.write)
            if collapsed and index in (0, len(self.tasks) - 1):
                console.warn(
                    f"{collapsed} Check the learning rates, and that view.normalisation suits the "
                    "weights."
                )
            self.writer.log(
                "test", index, {k: v for k, v in figures.items() if isinstance(v, float)}
            )
            if len(tested) < len(self.tasks):
                self.writer.commit(partial(folder.write_results, self._results(tested)))
            console.say(
                f"Session {index}: {figures['accuracy']:.2f} % on {figures['classes']} classes "
                f"({np.nansum([*times.sessions[index].values()]):.1f} s)"
            )
        results = self._results(tested)
        self.writer.commit(partial(self._conclude, results))
        return results

    def _results(self, tested: list[Tree]) -> Tree:
        return assemble_results(self.manifest, self.model.head.headline, tested)

    def _record_images(self) -> None:
        folder, donor = self.writer.folder, self.model.settings.init_from
        if folder.read_seen():
            return
        base, *shots = (task.train for task in self.tasks)
        # A donor has the same base images, which this run may otherwise never read.
        taken = RunFolder(donor).read_seen() if donor and not folder.saved_sessions() else None
        of_base = taken.base if taken else digests(self.model, base)
        folder.write_seen(Seen(of_base, digests(self.model, *shots)))

    def _conclude(self, results: Tree) -> None:
        """Whole results mark a run as finished, so they are written once all else is sound."""
        folder = self.writer.folder
        folder.check_sessions_before(len(self.tasks))
        folder.write_calibration(
            self_calibration.of_run(self.model, self.tasks, self.manifest, folder, self._held_out)
        )
        folder.remove_snapshots()
        folder.write_results(results)

    @cached_property
    def _held_out(self) -> Bool[np.ndarray, " k"]:
        """Which base images the run that trains the base session leaves out of its training."""
        config, base = self.manifest.base_config or self.manifest.config, self.tasks[0].train
        rule = HeldOut(**config.get("calibration", {}))
        if not (rule.held_out and config["train"]["epochs"]):
            return np.zeros(len(base), bool)
        return rule.among(base, digests(self.model, base))

    @cached_property
    def _trained_on(self) -> list[Examples]:
        base, *shots = (task.train for task in self.tasks)
        return [base[~self._held_out] if self._held_out.any() else base, *shots]

    def _sessions(
        self, initial: initialisation.Initialisation, saved: int, first: int, times: Times
    ) -> Iterator[tuple[int, Tree]]:
        """Each one's parameters, once they are saved."""
        folder, params = self.writer.folder, initial.params or self.model.random_params()
        for index in range(first, len(self.tasks)):
            if index <= saved:
                params = partition.complete(folder.load_session(index))
            else:
                params = self._learn(params, index, initial, stopwatch := Stopwatch())
                times.sessions.append({"learning": (seconds := stopwatch.seconds), "testing": 0.0})
                if index == 0:
                    times.base_training = _base_training(initial, seconds)
                self.writer.commit(times.write)
                self.writer.commit(partial(folder.save_session, index, params))
            yield index, params

    def _tested(
        self, sessions: Iterator[tuple[int, Tree]]
    ) -> Iterator[tuple[int, Evaluation, float]]:
        """Each one's evaluation, and the seconds that it took."""
        if not self.evaluate.tests_all_at_once:
            for index, params in sessions:
                stopwatch = Stopwatch()
                yield index, self.evaluate(params, index), stopwatch.seconds
            return
        console.say(
            "The test images' features exceed data.temporary_mb, so all sessions are tested in one "
            "pass at the end."
        )
        learnt, stopwatch = dict(sessions), Stopwatch()
        evaluations, seconds = self.evaluate.all_at_once(learnt), stopwatch.seconds
        for index, evaluation in evaluations.items():
            yield index, evaluation, seconds / len(evaluations)

    def _learn(
        self, params: Tree, index: int, initial: initialisation.Initialisation, stopwatch: Stopwatch
    ) -> Tree:
        names = [task.class_names for task in self.tasks[: index + 1]]
        trains = index > 0 or initial.work is Work.TRAIN
        if trains:
            *earlier, own = self._trained_on[: index + 1]
            session = self.model.session(names, own, earlier)
            observer = SessionObserver(
                self.writer, index, partial(self._accuracy, session), stopwatch
            )
            params = self.model.learn(
                params, session, observer, 0 if index else initial.stages_done
            )
        if index == 0 and (initial.work is Work.ENROL or (trains and self._held_out.any())):
            with self.model.extractor.temporary():
                session = self.model.session(names, self.tasks[0].train)
                params = self.model.enrol(params | {"head": {}}, session)
        # Each host finished the session by itself. All must go on from what is saved.
        written = {"method", "head", *(path.split("/")[0] for path in self.model.method.rewrites)}
        return params | devices.from_primary({branch: params[branch] for branch in written})

    def _accuracy(self, session: Session, params: Tree) -> float:
        return self.evaluate(self.model.conclude(params, session), session.index).figures[
            "accuracy"
        ]


def _base_training(initial: initialisation.Initialisation, seconds: float) -> float | None:
    """Of a run whose base session took so many seconds, with those of its donor."""
    if not (donor := initial.settings.init_from):
        return seconds
    theirs = (RunFolder(donor).read_times() or {}).get("base_training")
    return theirs + seconds if theirs is not None and initial.work is Work.TRAIN else theirs
