"""Learning one session: the method begins, trains its stages and finishes; the head enrols."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fscil_jax.core import digests
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples
from fscil_jax.data.pipeline import RawImages
from fscil_jax.interface import FeatureStream, Network, Session, Stage, Tree
from fscil_jax.interface.head import DescriptorHead
from fscil_jax.interface.session import OfBatch
from fscil_jax.learner import contract, feature_keys, naming, scoring
from fscil_jax.learner.model import Model
from fscil_jax.training import devices, memory, partition, pixels
from fscil_jax.training.features import (
    PATCHES,
    PATCHES_ONCE,
    POOLED,
    Extractor,
    Reading,
    with_labels,
)
from fscil_jax.training.trainer import Observer, Trainer, check_batches

_UNOBSERVED = Observer()
_WITHOUT_IMAGES: Any = dict.fromkeys(("features", "summed", "squared_gradients"))


def learn(
    model: Model,
    params: Tree,
    session: Session,
    observer: Observer = _UNOBSERVED,
    stages_done: int = 0,
) -> Tree:
    """The parameters after `session`."""
    with model.extractor.temporary(), memory.memory_advice("The session"):
        if session.counts.all():  # Otherwise `naming.check` has seen that the method can sit out.
            params = begin(model, params, session)
            params = finish(model, train(model, params, session, observer, stages_done), session)
        return enrol(model, params, session)


def begin(model: Model, params: Tree, session: Session) -> Tree:
    start = partial(model.method.start_session, params)
    if not session.index:
        shapes_only = partial(start, replace(session, **_WITHOUT_IMAGES))
        memory.check_result("What the method trains", shapes_only)
    with devices.full_precision():
        return contract.parameters(model.method, "begin", start(_for_method(model, session)))


def train(
    model: Model, params: Tree, session: Session, observer: Observer, stages_done: int = 0
) -> Tree:
    """Run the method's stages, or what a snapshot or `stages_done` leaves of them."""
    stages = contract.stages(model.method, model.method.stages(params, _for_method(model, session)))
    if resumed := observer.resume() if stages else None:
        # A snapshot may predate some leaves that `begin` now makes.
        params = partition.merge(partition.flat(params), partition.flat(resumed.params))
    elif stages and not (session.index or stages_done):
        contract.check_fields_apply(stages[0], model.settings, model.summary)
    first = resumed.stage if resumed else stages_done
    left = {n: stage for n, stage in enumerate(stages) if n >= first and stage.training.epochs}
    for stage in left.values():
        check_batches(stage)
    for number, stage in left.items():
        trainer = make_trainer(model, params, stage, session.index, number, observer)
        params = trainer.run(params, resumed if number == first else None)
    return params


def finish(model: Model, params: Tree, session: Session) -> Tree:
    with devices.full_precision():
        ended = model.method.end_session(params, _for_method(model, session))
    return contract.parameters(model.method, "finish", ended)


def enrol(model: Model, params: Tree, session: Session) -> Tree:
    with devices.full_precision():
        enrolled = params | {"head": model.head.enrol(params, session)}
    params = jax.tree.map(np.asarray, contract.parameters(model.head, "enrol", enrolled))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params["head"])):
        raise UserError(
            f"Session {session.index} left weights that are not finite in the head "
            f"{model.settings.head!r}. Lower its learning rate."
        )
    if not session.counts.all() and scoring.class_count(model, params) != sum(session.class_counts):
        raise UserError(f"{type(model.head).__name__}.enrol left out a class that has no images.")
    return params


def check_ahead(model: Model, session: Session) -> None:
    """Refuse a later session's batch sizes now, if they depend on no parameters or features."""
    unknown: Any = None
    session = replace(session, earlier=unknown, **_WITHOUT_IMAGES)
    stages: tuple[Stage, ...] = ()
    with suppress(Exception):  # It reads what is not there yet.
        stages = contract.stages(model.method, model.method.stages(unknown, session))
    for stage in stages:
        if stage.training.epochs:
            check_batches(stage)


def make_trainer(
    model: Model,
    params: Tree,
    stage: Stage,
    session: int = 0,
    number: int = 0,
    observer: Observer = _UNOBSERVED,
) -> Trainer:
    """For the stage of this `number` in a session, within what the config lets it train."""
    partition.check_paths("trainable path", stage.trainable, params)
    partition.check_paths("carried path", stage.carry, params)
    chosen, training = model.settings.backbone, stage.training
    held = [f"backbone/{name}" for name in params["backbone"].keys() - _trainable_layers(model)]
    if held:
        leaves, _ = partition.split(params, stage.trainable)
        stage = replace(stage, trainable=tuple(p for p in leaves if not partition.below(p, held)))
    stage = replace(stage, update_statistics=stage.update_statistics and not chosen.frozen)
    moving, _ = partition.split(params, [*stage.trainable, *stage.carry])
    features_move = any(partition.below(path, model.plain.paths) for path in moving)
    needs_images = not chosen.frozen or stage.forward or stage.augment or features_move
    backbone = model.backbone.clone(
        axis_name=devices.AXIS,
        dtype=jnp.dtype(devices.precision(training.precision)),
        stochastic_depth=training.stochastic_depth,
    )
    blocks = chosen.trained_blocks
    return Trainer(
        stage=stage,
        number=number,
        network=Network(
            backbone,
            model.summary,
            fixed_until=model.summary.before_last(blocks) if blocks else None,
            rematerialise=training.rematerialise,
        ),
        embed=model.method.embed,
        backbone_rate=chosen.rate_factor if stage.slows_backbone else 1,
        loader=model.loader if stage.augmented else model.loader.unaugmented,
        transforms=model.settings.chosen_transforms if stage.augmented else (),
        cached=None if needs_images else model.plain.cached(params, stage.examples),
        seed=model.seed("stage", session, number),
        observer=observer,
        settles_after=None if session else model.settings.train.settles_after,
        device_count=observer.device_count,
        lora_rank=chosen.lora_rank,
        lora_layers=chosen.lora_layers,
    )


# What a method or a head may know of a session.


def make_session(
    model: Model,
    class_names: Sequence[Sequence[str]],
    own: Examples,
    earlier: Sequence[Examples] = (),
) -> Session:
    """`class_names` has each session's, this one's last."""
    index, reading = len(class_names) - 1, PATCHES if "patches" in model.head.reads else POOLED

    def squared_gradients(params: Tree, stage: Stage, max_batches: int) -> Tree:
        return make_trainer(model, params, stage, index).squared_gradients(params, max_batches)

    return Session(
        class_counts=tuple(map(len, class_names)),
        class_names=tuple(name for names in class_names for name in names),
        examples=own,
        earlier=tuple(earlier) if model.method.needs_old_data else (),
        features=partial(_features, model, model.extractor, reading, own, index),
        fit_basis=partial(_fit_basis, model),
        descriptors=partial(_descriptors, model, own),
        texts=partial(naming.texts, model, class_names[-1]),
        squared_gradients=squared_gradients,
        summed=partial(_summed, model),
        backbone=model.backbone,
        layers=_trainable_layers(model),
        last_layers=partial(_trainable_layers, model),
        loader=model.loader,
        feature_shape=model.feature_shape,
        training=model.settings.train,
        key=_key(model.seed("session", index)),
    )


_key = jax.jit(jax.random.key)


def _for_method(model: Model, session: Session) -> Session:
    """Whatever the head averages or reads, so that it has no say in what is trained."""
    features = partial(_features, model, model.plain, PATCHES, session.examples, session.index)
    return replace(session, features=features)


def _features(
    model: Model,
    extractor: Extractor,
    reading: Reading,
    own: Examples,
    index: int,
    params: Tree,
    examples: Examples | None = None,
    *,
    augment: bool = False,
) -> FeatureStream:
    """A frozen backbone's are kept, unless they are patches and too large."""
    examples = own if examples is None else examples
    if not len(examples):
        return
    if not model.settings.backbone.frozen:
        seed = model.seed("shots", index) if augment else None
        batches = extractor.stream(params, examples, seed)
    elif reading is POOLED or model.can_keep_patches(examples):
        batches = extractor.cached(params, examples, reading).batches(model.scoring_batch)
    else:
        batches = extractor.read(params, examples, PATCHES_ONCE)
    yield from with_labels(batches, examples)


def _descriptors(
    model: Model, own: Examples, params: Tree, basis: Tree, examples: Examples | None = None
) -> Iterator[tuple[Any, np.ndarray]]:
    examples = own if examples is None else examples
    if not len(examples):
        return
    kept = model.extractor.cached(params, examples, model.descriptors(basis))
    for batch, labels in with_labels(kept.batches(model.scoring_batch), examples):
        yield batch.patches[:, 0], labels


def _fit_basis(model: Model, params: Tree, examples: Examples, **settings: Any) -> Tree:
    assert isinstance(model.head, DescriptorHead)
    name = digests.of_json(feature_keys.of_head(model.settings), settings)
    return model.extractor.fitted(params, examples, partial(model.head.fit_basis, **settings), name)


def _summed(
    model: Model, function: OfBatch, params: Tree, examples: Examples, batch_size: int
) -> Tree:
    @jax.jit
    def of_batch(params: Tree, raw: RawImages, labels: np.ndarray) -> Tree:
        images = pixels.prepare(raw, model.loader.view)
        return function(params, replace(model.plain.network), images, labels)

    labels = np.split(examples.labels, range(batch_size, len(examples), batch_size))
    batches = model.loader.single_pass(examples, batch_size)
    return jax.device_get(reduce(optax.tree.add, map(partial(of_batch, params), batches, labels)))


def _trainable_layers(model: Model, blocks: int | None = None) -> tuple[str, ...]:
    """Of all of the backbone's blocks, or of its last so many."""
    chosen, summary = model.settings.backbone, model.summary
    if chosen.frozen:
        return ()
    limits = [count for count in (blocks, chosen.trained_blocks) if count is not None]
    return summary.parameters_after(summary.before_last(min(limits)) if limits else None)
