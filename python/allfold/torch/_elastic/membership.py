"""The ranks of an elastic job, as they are lost and replaced."""

import contextlib
import warnings
from collections.abc import Sequence

import torch

import allfold
from allfold._options import Options
from allfold.torch._elastic import admission
from allfold.torch._elastic.description import require_equal
from allfold.torch._log import info

#: The failures that `shrink` mends.
RANK_LOST = (allfold.PeerLostError, allfold.TimeoutError, allfold.AbortedError)

_MOST_INVITATIONS = 16
_MESSAGE_BYTES = 512


class Membership:
    """Holds the job's current communicator."""

    def __init__(self, device: torch.device, description: bytes, timeout: float | None) -> None:
        self.comm = allfold.Communicator()
        self._device = device
        self._description = description
        self._options: Options = {"device": str(device), "timeout": timeout, "relaxed": False}
        self._address = admission.JobAddress.from_environment()
        self._listener: admission.Listener | None = None
        #: The result of a `grow`, until it is known whether all old ranks have it.
        self._grown: allfold.Communicator | None = None
        self._invitations = 0

    def start_job(self) -> None:
        self.listen()
        self.comm = allfold.init(**self._options)
        descriptions = [bytes(each) for each in self._allgather(self._description)]
        for rank, description in enumerate(descriptions):
            require_equal("rank 0", descriptions[0], f"rank {rank}", description)

    def join_job(self) -> None:
        """Waits until the job has grown by this process. It is called again if that is undone."""
        if self._address is None:
            raise allfold.InvalidArgumentError(
                "ALLFOLD_JOIN is set, but nothing names the job; set ALLFOLD_JOIN_PORT and "
                "ALLFOLD_SECRET as its ranks have them, or on their host ALLFOLD_ID"
            )
        self.comm.destroy()
        with allfold.Communicator.init_all(["cpu"], timeout=self._options["timeout"])[0] as alone:
            timeout = alone.timeout  # With ALLFOLD_TIMEOUT and the default applied.
        while True:
            invitation = admission.Search(self._address, self._description).run(timeout)
            self._invitations += 1
            try:
                with invitation.connection.stream:
                    return self._accept(invitation)
            except (OSError, *RANK_LOST) as error:
                if self._invitations >= _MOST_INVITATIONS:
                    message = f"this replacement failed to join {self._invitations} times: {error}"
                    raise allfold.PeerLostError(message) from error

    def _accept(self, invitation: admission.Invitation) -> None:
        connection, nranks, unique_id = invitation
        # In a group the communicator exists before its set-up, so the watcher can abort that.
        with contextlib.ExitStack() as watching, allfold.group():
            self.comm = allfold.Communicator().grow(nranks, unique_id, nranks - 1, **self._options)
            watching.enter_context(connection.watched(self.comm.abort))

    def listen(self) -> None:
        if self._address and not self._listener:
            self._listener = admission.Listener(self._address, self._description)

    def has_replacement(self) -> bool:
        return self._listener is not None and self._listener.has_replacement()

    def admit(self, inviter: int) -> None:
        """Collective. Grows by the replacement that waits at rank `inviter`. `gather` follows."""
        nranks = self.comm.nranks + 1
        try:
            if self.comm.rank != inviter:
                self._grown = self.comm.grow(nranks)
                return
            assert self._listener and self._address
            connection = self._listener.take_replacement()
            spans_hosts = any(map(self.comm.host_of, range(self.comm.nranks)))
            unique_id = allfold.get_unique_id(local=not spans_hosts and not self._address.port)
            with contextlib.suppress(OSError):
                connection.invite(nranks, unique_id)
            # Nothing but an abort ends the wait for a replacement that has died on its way.
            with connection.watched(self.comm.abort):
                self._grown = self.comm.grow(nranks, unique_id)
        except allfold.Error as error:
            if self.comm.rank == inviter and not isinstance(error, RANK_LOST):
                warnings.warn(f"a replacement could not join: {error}", stacklevel=1)

    def gather(self, value: int) -> list[int]:
        """Collective. Every rank's `value`, after `admit` with the new rank's too.

        `grow` may have failed on some ranks only, so the old ranks first settle on the old
        communicator whether all of them have the new one. Otherwise two groups could carry on.
        """
        while True:
            rows = self._allgather([value, self._grown is not None], torch.int64)
            grown, self._grown = self._grown, None
            if grown is None or not all(has_grown for _, has_grown in rows):
                if grown is not None:
                    grown.destroy()
                return [each for each, _ in rows]
            self.comm.destroy()
            self.comm = grown
            info(f"rank {grown.rank}: a replacement joins as rank {grown.nranks - 1}")

    def gather_rows(self, row: Sequence[int]) -> list[list[int]]:
        """Collective."""
        return self._allgather(row, torch.int64)

    def first_message(self, own: str) -> str:
        """Collective. That of the lowest rank whose message is not empty."""
        rows = self._allgather(own.encode().ljust(_MESSAGE_BYTES)[:_MESSAGE_BYTES])
        return next(filter(None, (bytes(row).decode(errors="replace").strip() for row in rows)), "")

    def shrink(self, cause: Exception) -> None:
        with self.comm as failed:
            # The trainer brings the ranks to one step itself.
            self.comm = failed.shrink(check_retry=False)
        info(f"carrying on as rank {self.comm.rank} of {self.comm.nranks} after: {cause}")

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        if self._grown:
            self._grown.destroy()
        self.comm.destroy()

    def _allgather(self, row: Sequence[int], dtype: torch.dtype = torch.uint8) -> list[list[int]]:
        own = torch.tensor(list(row), dtype=dtype, device=self._device)
        rows = own.new_empty(self.comm.nranks, len(own))
        self.comm.allgather(own, rows)
        self.comm.synchronize()
        values: list[list[int]] = rows.tolist()
        return values
