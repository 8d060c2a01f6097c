"""The loop over sessions: learn, save, test."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from fscil_jax import console
from fscil_jax.data.protocol import Task
from fscil_jax.experiment import origins
from fscil_jax.experiment.evaluation import Evaluation, Evaluator
from fscil_jax.experiment.origins import Work
from fscil_jax.experiment.writer import RunWriter, SessionObserver
from fscil_jax.interface import Session, Tree
from fscil_jax.learner import calibrating
from fscil_jax.learner.model import Model
from fscil_jax.storage.run_folder import Manifest, assemble_results
from fscil_jax.training import devices, partition

_STEPS_TO_SETTLE = 100  # A running mean then keeps 0.9^100 of where it started.


@dataclass(frozen=True)
class Experiment:
    model: Model
    tasks: list[Task]
    evaluate: Evaluator
    writer: RunWriter
    manifest: Manifest

    def finish(self, origin: origins.Origin, saved: int, tested: list[Tree]) -> Tree:
        """Carry on from the checkpoint of session `saved` and the results so far."""
        folder, tested = self.writer.folder, tested[: max(saved, 0)]
        sessions, began = self._sessions(origin, saved, len(tested)), time.monotonic()
        for index, params, (figures, collapsed) in self._tested(sessions):
            tested.append(figures)
            if collapsed and index in (0, len(self.tasks) - 1):
                console.warn(collapsed + self._stale_statistics(params))
            self.writer.log(
                "test", index, {k: v for k, v in figures.items() if isinstance(v, float)}
            )
            results = assemble_results(self.manifest, self.model.head.headline, tested)
            self.writer.commit(partial(folder.write_results, results))
            console.say(
                f"Session {index}: {figures['accuracy']:.2f} % on {figures['classes']} classes "
                f"({time.monotonic() - began:.1f} s)"
            )
            began = time.monotonic()
        self.writer.commit(folder.remove_snapshots)
        return results

    def _sessions(
        self, origin: origins.Origin, saved: int, first: int
    ) -> Iterator[tuple[int, Tree]]:
        """Each one's parameters, once they are saved."""
        folder, params = self.writer.folder, origin.params or self.model.random_params()
        for index in range(first, len(self.tasks)):
            if index <= saved:
                params = partition.complete(folder.load_session(index))
            else:
                params = self._learn(params, index, origin)
                self.writer.commit(partial(folder.save_session, index, params))
            yield index, params

    def _tested(
        self, sessions: Iterator[tuple[int, Tree]]
    ) -> Iterator[tuple[int, Tree, Evaluation]]:
        if not self.evaluate.tests_all_at_once:
            return ((index, params, self.evaluate(params, index)) for index, params in sessions)
        console.say(
            "The test images' features exceed data.temporary_mb, so all sessions are tested in one "
            "pass at the end."
        )
        learnt = dict(sessions)
        return ((i, learnt[i], found) for i, found in self.evaluate.all_at_once(learnt).items())

    def _learn(self, params: Tree, index: int, origin: origins.Origin) -> Tree:
        names = [task.class_names for task in self.tasks[: index + 1]]
        *earlier, own = (task.train for task in self.tasks[: index + 1])
        session = self.model.session(names, own, earlier)
        if index == 0 and origin.work is Work.ENROL:
            with self.model.extractor.temporary():
                params = self.model.enrol(params, session)
        elif index or origin.work is Work.TRAIN:
            observer = SessionObserver(self.writer, index, partial(self._accuracy, session))
            params = self.model.learn(params, session, observer, 0 if index else origin.stages_done)
        # Each host finished the session by itself. All must go on from what is saved.
        written = {"method", "head", *(path.split("/")[0] for path in self.model.method.rewrites)}
        params = params | devices.from_primary({branch: params[branch] for branch in written})
        if index == 0:
            found = origin.calibration or calibrating.within_base_session(
                self.model, params, session
            )
            self.writer.commit(partial(self.writer.folder.write_calibration, found))
        return params

    def _accuracy(self, session: Session, params: Tree) -> float:
        return self.evaluate(self.model.conclude(params, session), session.index).figures[
            "accuracy"
        ]

    def _stale_statistics(self, params: Tree) -> str:
        train = (self.manifest.base_config or self.manifest.config)["train"]
        steps = train["epochs"] * max(1, len(self.tasks[0].train) // train["batch_size"])
        if not params["batch_stats"] or steps not in range(1, _STEPS_TO_SETTLE):
            return " Check the learning rates, and that view.normalisation suits the weights."
        return (
            f" After {steps} steps, batch norm's running statistics are still far from those that "
            f"the layers trained with. Train for at least {_STEPS_TO_SETTLE} steps."
        )
