"""Converts a model on its way to the trainer through a pipe, so that no copy is written to disk."""

import fcntl
import os
import threading
from contextlib import suppress

import numpy as np

from llmhip._formats.model import Model, Precision, in_pieces, storage_type

_PIPE_BYTES = 2**20  # the most that Linux allows by default. Its usual 64 KiB halves the speed.


class WeightPipe:
    """For one start of the trainer, whose --weights takes the `path`. Close it once that has ended."""

    def __init__(self, model: Model, of_matrices: Precision) -> None:
        self._reader, writer = os.pipe()
        with suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.path = f"/proc/{os.getpid()}/fd/{self._reader}"
        self.failure: Exception | None = None  # which the trainer sees only as an early end
        threading.Thread(target=self._write, args=(writer, model, of_matrices), daemon=True).start()

    def close(self) -> None:
        os.close(self._reader)

    def _write(self, writer: int, model: Model, of_matrices: Precision) -> None:
        with suppress(BrokenPipeError), os.fdopen(writer, "wb") as pipe:
            try:
                for tensor in model.config.tensors():
                    dtype = storage_type(of_matrices if tensor.shape[1:] else "fp32")
                    for piece in in_pieces(model.weights[tensor.name]):
                        pipe.write(np.ascontiguousarray(piece, dtype).view(np.uint8).data)
            except BrokenPipeError:  # the trainer will say why it stopped reading
                raise
            except Exception as error:
                self.failure = error
