"""The base of the GPU and MLX backends' EncoderOps, whose rows stay on a device."""

from collections.abc import Iterator
from contextlib import contextmanager

from bonsai_mlx.backends.encoder import Heads, Rows
from bonsai_mlx.backends.gpu.device import Buffer, Memory
from bonsai_mlx.backends.protocol import StepLimits
from bonsai_mlx.base.arrays import Floats


class DeviceRows:
    """Moves an encoder's rows to a device and back. Subclasses supply the arithmetic."""

    def __init__(self, memory: Memory, limits: StepLimits) -> None:
        self._memory = memory
        # On a Mac, a piece's attention reaches the limit for a step at about 15,000 image tokens.
        self.rows = 2 * limits.tokens

    def upload(self, values: Floats) -> Buffer:
        with self._session():
            return self._memory.upload(values)

    def download(self, x: Rows) -> Floats:
        with self._session():
            return self._memory.read(self._floats(x))

    def wait(self, x: Rows | Heads) -> None:
        """Wait for rows, or for `Heads`, which are a list of buffers."""
        with self._session():
            self._memory.wait(x if isinstance(x, list) else [self._floats(x)])

    def _floats(self, x: Rows) -> Buffer:
        """Return the buffer that holds these rows as floats."""
        return x

    @contextmanager
    def _session(self) -> Iterator[None]:
        with self._memory.lock, self._memory.session():
            yield
