"""The secret that names a communicator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from allfold import _core
from allfold._errors import InvalidArgumentError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SIZE = 128


class UniqueId:
    """128 bytes that name one communicator and admit their holders.

    Make one with `get_unique_id` and hand it to the other ranks, pickled or as bytes or hex.
    """

    def __init__(self) -> None:
        self._bytes = bytearray(_SIZE)

    @staticmethod
    def from_bytes(b: bytes | bytearray | memoryview) -> UniqueId:
        """The inverse of `bytes(unique_id)`."""
        try:
            data = bytearray(memoryview(b))
        except TypeError:
            raise InvalidArgumentError(f"a unique id is bytes, not {type(b).__name__}") from None
        if len(data) != _SIZE:
            raise InvalidArgumentError(f"a unique id has {_SIZE} bytes, not {len(data)}")
        unique_id = UniqueId()
        unique_id._bytes = data
        return unique_id

    @staticmethod
    def from_hex(text: str) -> UniqueId:
        """The inverse of `hex`."""
        try:
            data = bytes.fromhex(text)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"text is not a unique id in hex: {error}") from None
        return UniqueId.from_bytes(data)

    def hex(self) -> str:
        return self._bytes.hex()

    @property
    def as_bytes(self) -> bytes:
        return bytes(self._bytes)

    @property
    def as_ndarray(self) -> NDArray[np.uint8]:
        """A writable view, for receiving an id in place."""
        import numpy as np

        return np.frombuffer(self._bytes, np.uint8)

    def __bytes__(self) -> bytes:
        return self.as_bytes

    def __getstate__(self) -> bytes:
        return self.as_bytes

    def __setstate__(self, state: bytes) -> None:
        self._bytes = bytearray(state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UniqueId) and self._bytes == other._bytes

    def __hash__(self) -> int:
        return hash(self.as_bytes)

    def __repr__(self) -> str:
        # The bytes admit their holder, so they stay out of logs.
        return "<allfold.UniqueId>" if any(self._bytes) else "<allfold.UniqueId: empty>"


UniqueId.__module__ = "allfold"


def get_unique_id(empty: bool = False, *, local: bool = False) -> UniqueId:
    """A new id. An `empty` one is all zeros, to receive into.

    Ranks on other hosts meet through this process, which listens for them until one of its own
    ranks has been set up with the id. A `local` id serves one host, and holds no resource.
    """
    return UniqueId() if empty else UniqueId.from_hex(_core.generate_id(local))


def to_hex(unique_id: object) -> str:
    """NCCL takes several ids to speed up its set-up; the first is enough here."""
    if isinstance(unique_id, list | tuple) and unique_id:
        unique_id = unique_id[0]
    if isinstance(unique_id, bytes | bytearray | memoryview):
        unique_id = UniqueId.from_bytes(unique_id)
    if not isinstance(unique_id, UniqueId):
        raise InvalidArgumentError(f"unique_id is of type {type(unique_id).__name__}, not UniqueId")
    return unique_id.hex()
