"""TensorBoard scalars."""

import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from etils import epath

from fscil_jax.storage import files


class EventLog:
    """Written without a background thread, so that a full disk is an error and not a hang."""

    def __init__(self, local: epath.Path, final: epath.Path) -> None:
        # Slow to import, as it brings PyTorch in if that is installed.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        self._local, self._final = local, final
        with files.writing(final):
            local.parent.mkdir(parents=True, exist_ok=True)
            self._records = RecordWriter(os.fspath(local))
            self._records.write(
                Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
            )

    def write(self, group: str, step: int, scalars: Mapping[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        with files.writing(self._final):
            for name, value in scalars.items():
                event = Event(
                    wall_time=time.time(), step=step, summary=scalar(f"{group}/{name}", value)
                )
                self._records.write(event.SerializeToString())
            self._records.flush()

    def upload(self) -> None:
        if self._local != self._final:
            with files.writing(self._final):
                files.copy(self._local, self._final)

    def close(self) -> None:
        with suppress(OSError):  # Whatever could not be flushed has been reported by `write`.
            self._records.close()


@contextmanager
def event_log(folder: epath.Path) -> Iterator[EventLog]:
    name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
    with files.local_stand_in(folder) as local:
        log = EventLog(local / name, folder / name)
        try:
            yield log
        finally:
            log.close()
