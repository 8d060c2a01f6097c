"""The loop over sessions: learn, save, test."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool

from fscil_jax.core import console
from fscil_jax.core.caching import LastUsed
from fscil_jax.data.dataset import Examples
from fscil_jax.data.feature_cache import FeatureCache
from fscil_jax.data.held_out import HeldOut
from fscil_jax.experiment import self_calibration
from fscil_jax.experiment.evaluation import Evaluation, Evaluator
from fscil_jax.experiment.initialisation import Work
from fscil_jax.experiment.resolving import Resolved
from fscil_jax.experiment.times import Stopwatch, Times
from fscil_jax.experiment.writer import RunWriter, SessionObserver
from fscil_jax.interface import Session, Tree
from fscil_jax.learner import learning
from fscil_jax.learner.model import Model
from fscil_jax.learner.seen import Digests, digests
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import Seen, assemble_results
from fscil_jax.training import devices


class Experiment:
    """A resolved run, from its newest checkpoint to its end."""

    def __init__(self, resolved: Resolved, folder: RunFolder, reused: LastUsed) -> None:
        self._resolved, self._folder, self._reused = resolved, folder, reused
        self._initial, self._tasks = resolved.initial, list(resolved.plan.tasks)
        self._model = Model(
            resolved.settings,
            self._initial.architecture,
            reused,
            classes=resolved.plan.classes,
            disk=FeatureCache.of_user(),
        )
        self._writer, self._times = RunWriter(folder), Times(folder, resolved.saved)
        self._is_open = False

    def run(self) -> Tree:
        """The contents of `results.json`."""
        folder, writer, saved = self._folder, self._writer, self._resolved.saved
        stored = folder.read_results() if saved >= 0 else None
        tested = stored["sessions"] if stored else []
        # This also holds the first write back until every host has read the folder.
        writer.check_same_everywhere(saved, len(tested))
        tested = tested[: max(saved, 0)]
        with writer:
            self._prepare()
            for index, evaluation, seconds in self._tested(self._sessions(first=len(tested))):
                tested.append(evaluation.figures)
                self._times.sessions[index]["testing"] = seconds
                writer.commit(self._times.write)
                results = assemble_results(self._manifest, self._model.head.headline, tested)
                if len(tested) < len(self._tasks):
                    writer.commit(partial(folder.write_results, results))
                self._announce(index, evaluation)
            writer.commit(partial(self._conclude, results))
        return results

    def _prepare(self) -> None:
        """A new run that trains its backbone leaves `_open` until its first step is compiling."""
        model, base, settings = self._model, self._tasks[0].train, self._model.settings
        model.summary.check()
        for index in range(max(1, self._resolved.saved + 1), len(self._tasks)):
            learning.check_ahead(model, self._session(index, self._tasks[index].train))
        trains = self._initial.work is Work.TRAIN and settings.train.epochs
        if self._resolved.stored or settings.backbone.frozen or not trains:
            self._open()
            return
        with console.muted():
            sample = replace(model.loader, workers=0).preload(base[:1], model.cache)
        if sample.source is not base.source:  # Training reads small images from a decoded copy.
            self._preload(0)

    def _open(self) -> None:
        """Meet any bad image, and only then write to the folder."""
        if self._is_open:
            return
        model, stored = self._model, self._resolved.stored
        needs_base_images = self._initial.work is Work.TRAIN or model.method.needs_old_data
        for index in range(0 if needs_base_images else 1, len(self._tasks)):
            self._preload(index)
        self._evaluate = Evaluator(model, self._tasks, self._reused)
        self._manifest = stored or self._resolved.new_manifest(self._reused)
        self._writer.claim(model.settings, None if stored else self._manifest)
        self._writer.commit(self._record_images)
        self._is_open = True

    def _sessions(self, first: int) -> Iterator[tuple[int, Tree]]:
        """Each one's parameters, once they are saved."""
        params = self._initial.params or self._model.random_params()
        for index in range(first, len(self._tasks)):
            if index <= self._resolved.saved:
                params = self._model.restored(self._folder.load_session(index))
            else:
                params = self._learn(params, index, stopwatch := Stopwatch())
                self._times.add(stopwatch.seconds, self._initial)
                self._open()
                self._writer.commit(self._times.write)
                save = partial(self._folder.save_session, index, params)
                self._writer.commit(partial(save, frozen=self._model.settings.backbone.frozen))
            yield index, params

    def _learn(self, params: Tree, index: int, stopwatch: Stopwatch) -> Tree:
        model, work = self._model, self._initial.work
        trains = index > 0 or work is Work.TRAIN
        if trains:
            *earlier, own = self._trained_on, *(task.train for task in self._tasks[1 : index + 1])
            session = self._session(index, own, *earlier)
            accuracy = partial(self._accuracy, session)
            observer = SessionObserver(self._writer, index, accuracy, stopwatch, self._open)
            done = 0 if index else self._initial.stages_done
            params = learning.learn(model, params, session, observer, done)
        if index == 0 and (work is Work.ENROL or (trains and self._held_out.any())):
            with model.extractor.temporary():
                session = self._session(0, self._tasks[0].train)
                params = learning.enrol(model, params | {"head": {}}, session)
        # Each host finished the session by itself. All must go on from what is saved.
        written = {"method", "head", *(path.split("/")[0] for path in model.method.rewrites)}
        return params | devices.from_primary({branch: params[branch] for branch in written})

    def _tested(
        self, sessions: Iterator[tuple[int, Tree]]
    ) -> Iterator[tuple[int, Evaluation, float]]:
        """Each one's evaluation, and the seconds that it took."""
        if not (self._model.features_are_fixed and self._evaluate.tests_all_at_once):
            for index, params in sessions:
                stopwatch = Stopwatch()
                yield index, self._evaluate(params, index), stopwatch.seconds
            return
        console.say(
            "The test images' features exceed data.temporary_mb, so all sessions are tested in one "
            "pass at the end."
        )
        learnt, stopwatch = dict(sessions), Stopwatch()
        evaluations, seconds = self._evaluate.all_at_once(learnt), stopwatch.seconds
        for index, evaluation in evaluations.items():
            yield index, evaluation, seconds / len(evaluations)

    def _announce(self, index: int, evaluation: Evaluation) -> None:
        figures, collapsed = evaluation
        if collapsed and index in (0, len(self._tasks) - 1):
            console.warn(
                f"{collapsed} Check the learning rates, and that view.normalisation suits the "
                "weights."
            )
        self._writer.log("test", index, {k: v for k, v in figures.items() if isinstance(v, float)})
        seconds = np.nansum([*self._times.sessions[index].values()])
        console.say(
            f"Session {index}: {figures['accuracy']:.2f} % on {figures['classes']} classes "
            f"({seconds:.1f} s)"
        )

    def _conclude(self, results: Tree) -> None:
        """Whole results mark a run as finished, so they are written once all else is sound."""
        folder, tasks = self._folder, self._tasks
        folder.check_sessions_before(len(tasks))
        folder.write_calibration(
            self_calibration.of_run(self._model, tasks, self._manifest, folder, self._held_out)
        )
        folder.remove_snapshots()
        folder.write_results(results)

    def _session(self, index: int, own: Examples, *earlier: Examples) -> Session:
        names = [task.class_names for task in self._tasks[: index + 1]]
        return learning.make_session(self._model, names, own, earlier)

    def _accuracy(self, session: Session, params: Tree) -> float:
        params = learning.enrol(self._model, learning.finish(self._model, params, session), session)
        return self._evaluate(params, session.index).figures["accuracy"]

    def _preload(self, index: int) -> None:
        task, model = self._tasks[index], self._model
        self._tasks[index] = replace(task, train=model.loader.preload(task.train, model.cache))

    def _record_images(self) -> None:
        folder, donor = self._folder, self._model.settings.init_from
        if folder.read_seen():
            return
        # A donor has the same base images, which this run may otherwise never read.
        taken = RunFolder(donor).read_seen() if donor and not folder.saved_sessions() else None
        shots = digests(self._model, *(task.train for task in self._tasks[1:]))
        folder.write_seen(Seen(taken.base if taken else self._base_digests, shots))

    @cached_property
    def _base_digests(self) -> Digests:
        return self_calibration.shared_digests(self._model, self._tasks[0].train)

    @cached_property
    def _held_out(self) -> Bool[np.ndarray, " k"]:
        """Which base images the run that trains the base session leaves out of its training."""
        stored, base = self._resolved.stored, self._tasks[0].train
        if stored:
            config = stored.base_config or stored.config
        else:
            config = self._initial.base_config or self._model.settings.to_json()
        rule = HeldOut(**config.get("calibration", {}))
        if not (rule.held_out and config["train"]["epochs"]):
            return np.zeros(len(base), bool)
        return rule.among(base, self._base_digests)

    @cached_property
    def _trained_on(self) -> Examples:
        base = self._tasks[0].train
        return base[~self._held_out] if self._held_out.any() else base
