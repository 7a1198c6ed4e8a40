"""How a replacement finds a running job, and gets the unique id for a `grow`.

The ranks of a host all listen at the job's address, and a replacement waits at each one that it
reaches. So no process has to outlive the others, and one that hangs keeps nobody out. The exchange
is:

    rank         a random challenge
    replacement  a random nonce, and a proof that it holds the job's secret
    rank         whether the proof is right, and then its name and the job's description, sealed
    replacement  one byte, if its own description is the same and it does not wait there already
    rank         before its next step: the new size and the unique id, sealed
"""

import collections
import contextlib
import errno
import hashlib
import hmac
import os
import queue
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import allfold
from allfold.torch._elastic.description import DESCRIPTION_BYTES, require_equal

_DIGEST_BYTES = 32
_YES, _NO = b"\1", b"\0"
_INVITATION = struct.Struct("!I128s")
_NAME_BYTES = 16
_MOST_HANDSHAKES = 64
#: Ranks cannot share a Unix socket's name, so each takes one of this many.
_UNIX_NAMES = 8
_SECONDS_FOR_HANDSHAKE = 5.0
_SECONDS_BETWEEN_TRIES = 0.1
_SECONDS_BETWEEN_SEARCHES = 0.25
#: A replacement that finds no listener for this long takes the job to have ended.
_SECONDS_TO_FIND_JOB = 5.0

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class _SecretsDiffer(ConnectionError):
    pass


def _close_inherited_sockets() -> None:
    """A data loader's worker would otherwise keep a dead rank's address."""
    for each in list(_sockets):
        each.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_replacement() -> bool:
    return bool(_variable("ALLFOLD_JOIN"))


@dataclass(frozen=True, repr=False)
class JobAddress:
    """A TCP port on each of the job's hosts, or without one Unix sockets that have no file."""

    key: bytes
    port: int | None

    @staticmethod
    def from_environment() -> "JobAddress | None":
        """None if the job takes no replacements."""
        secret, port = _variable("ALLFOLD_SECRET"), _variable("ALLFOLD_JOIN_PORT")
        if not port:
            job = _variable("ALLFOLD_ID").lower()
            return JobAddress(os.fsencode(f"{job} {secret}"), None) if job else None
        if not port.isdecimal() or not 1 <= int(port) <= 65535:
            raise allfold.InvalidArgumentError(f"ALLFOLD_JOIN_PORT={port} is not from 1 to 65535")
        if not secret:
            raise allfold.InvalidArgumentError(
                "ALLFOLD_JOIN_PORT is set, so replacements must prove that they belong to the job; "
                "give all ranks the same random ALLFOLD_SECRET"
            )
        return JobAddress(os.fsencode(f"{int(port)} {secret}"), int(port))

    def sign(self, message: bytes) -> bytes:
        return hmac.digest(self.key, b"allfold admission " + message, "sha256")

    def listen(self) -> socket.socket:
        if self.port is None:
            *names, last = self.places([])
            for name in names:
                with contextlib.suppress(OSError):
                    return socket.create_server(name, family=socket.AF_UNIX)
            return socket.create_server(last, family=socket.AF_UNIX)
        # The system deals connections out among the processes of one user that share the port.
        if _variable("ALLFOLD_INTERFACE") == "lo":
            return socket.create_server(("127.0.0.1", self.port), reuse_port=True)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", self.port), family=family, reuse_port=True, dualstack_ipv6=both
        )

    def places(self, hosts: list[str]) -> list[str]:
        """What to pass to `connect`."""
        if self.port is not None:
            return hosts
        return [f"{self._unix_name()}-{number}" for number in range(_UNIX_NAMES)]

    def connect(self, place: str) -> socket.socket:
        if self.port is not None:
            return socket.create_connection((place, self.port), _SECONDS_FOR_HANDSHAKE)
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(_SECONDS_FOR_HANDSHAKE)
            stream.connect(place)
            return stream.dup()

    def _unix_name(self) -> str:
        return "\0allfold-join-" + self.sign(b"name").hex()[:32]


class Connection:
    """Between a replacement and a rank that listens. Any failure is an OSError."""

    def __init__(self, stream: socket.socket, address: JobAddress) -> None:
        _sockets.add(stream)
        stream.settimeout(_SECONDS_FOR_HANDSHAKE)
        self.stream = stream
        self._address = address
        self._session = b""

    def check_replacement(self, name: bytes, description: bytes) -> None:
        self._require_own_user()
        challenge = os.urandom(_DIGEST_BYTES)
        self.stream.sendall(challenge)
        proof = self._start_session(challenge, self._receive(_DIGEST_BYTES))
        if not hmac.compare_digest(proof, self._receive(_DIGEST_BYTES)):
            self.stream.sendall(_NO)
            raise _SecretsDiffer
        self.stream.sendall(_YES + self._seal(b"description", name + description))
        self._receive(1)

    def introduce(self, description: bytes) -> bytes:
        """Returns the listener's name. Raises MismatchError if the job has another description."""
        self._require_own_user()
        nonce = os.urandom(_DIGEST_BYTES)
        self.stream.sendall(nonce + self._start_session(self._receive(_DIGEST_BYTES), nonce))
        if self._receive(1) != _YES:
            raise _SecretsDiffer
        theirs = self._receive_sealed(b"description", _NAME_BYTES + DESCRIPTION_BYTES)
        require_equal("the job", theirs[_NAME_BYTES:], "this replacement", description)
        return theirs[:_NAME_BYTES]

    def ask_to_join(self) -> None:
        self.stream.sendall(_YES)

    def invite(self, nranks: int, unique_id: allfold.UniqueId) -> None:
        self.stream.sendall(self._seal(b"invitation", _INVITATION.pack(nranks, bytes(unique_id))))

    def await_invitation(self) -> tuple[int, allfold.UniqueId]:
        self.stream.settimeout(None)
        nranks, data = _INVITATION.unpack(self._receive_sealed(b"invitation", _INVITATION.size))
        return nranks, allfold.UniqueId.from_bytes(data)

    def is_open(self) -> bool:
        """For a connection on which the other side has nothing to say."""
        events = select.poll()
        events.register(self.stream, select.POLLIN)
        return not events.poll(0)

    @contextlib.contextmanager
    def watched(self, on_loss: Callable[[], object]) -> Iterator[None]:
        """Calls `on_loss` on another thread if the other side dies or raises in its own block.

        In set-up, a rank that has yet to arrive would otherwise only seem late. The connection is
        closed afterwards.
        """
        ended = threading.Event()

        def watch() -> None:
            try:
                self._receive(1)
            except OSError:
                if not ended.is_set():
                    on_loss()

        self.stream.settimeout(None)
        watcher = threading.Thread(target=watch, name="allfold-join", daemon=True)
        watcher.start()
        try:
            yield
            with contextlib.suppress(OSError):
                self.stream.sendall(_YES)
        finally:
            ended.set()
            _shut_down(self.stream)
            watcher.join()
            self.stream.close()

    def _require_own_user(self) -> None:
        if self._address.port is None:
            peer = self.stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", peer)[1] != os.geteuid():
                raise _SecretsDiffer

    def _start_session(self, challenge: bytes, nonce: bytes) -> bytes:
        """Returns the replacement's proof."""
        self._session = self._address.sign(b"session" + challenge + nonce)
        return self._address.sign(b"proof" + challenge + nonce)

    def _mask(self, label: bytes, data: bytes) -> bytes:
        mask = hashlib.shake_256(self._session + label).digest(len(data))
        return bytes(a ^ b for a, b in zip(data, mask, strict=True))

    def _seal(self, label: bytes, data: bytes) -> bytes:
        masked = self._mask(label, data)
        return masked + hmac.digest(self._session, label + masked, "sha256")

    def _receive_sealed(self, label: bytes, size: int) -> bytes:
        sealed = self._receive(size + _DIGEST_BYTES)
        data = self._mask(label, sealed[:size])
        if not hmac.compare_digest(sealed, self._seal(label, data)):
            raise _SecretsDiffer
        return data

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.stream.recv(size - len(data))):
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
            data += more
        return data


def _shut_down(stream: socket.socket) -> None:
    """Wakes a thread that waits on it."""
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


class Listener:
    """Checks replacements in the background, and queues them for the training thread."""

    def __init__(self, address: JobAddress, description: bytes) -> None:
        self._address = address
        self._description = description
        self._name = os.urandom(_NAME_BYTES)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._handshakes: list[Connection] = []
        self._waiting: collections.deque[Connection] = collections.deque()
        self._server: socket.socket | None = None
        try:
            self._bind()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise allfold.ResourceError(f"cannot listen for replacements: {error}") from None
        self._thread = threading.Thread(target=self._serve, name="allfold-join", daemon=True)
        self._thread.start()

    def has_replacement(self) -> bool:
        while self._waiting and not self._waiting[0].is_open():
            self._waiting.popleft().stream.close()
        return bool(self._waiting)

    def take_replacement(self) -> Connection:
        """After `has_replacement`. It may have died since."""
        return self._waiting.popleft()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for each in self._handshakes:
                _shut_down(each.stream)
            if self._server:
                _shut_down(self._server)
        self._thread.join()
        if self._server:
            self._server.close()
        while self._waiting:
            self._waiting.pop().stream.close()

    def _bind(self) -> socket.socket | None:
        with self._lock:
            if self._server is None and not self._closed.is_set():
                self._server = self._address.listen()
                _sockets.add(self._server)
            return self._server

    def _serve(self) -> None:
        while not self._closed.is_set():
            try:
                if server := self._bind():
                    self._start_handshake(Connection(server.accept()[0], self._address))
            except (OSError, RuntimeError):
                # Other processes have the address, or descriptors or threads are short.
                self._closed.wait(_SECONDS_BETWEEN_TRIES)

    def _start_handshake(self, connection: Connection) -> None:
        with self._lock:
            self._handshakes.append(connection)
            # Silent connections must not keep a replacement out.
            for oldest in self._handshakes[:-_MOST_HANDSHAKES]:
                _shut_down(oldest.stream)
        threading.Thread(target=self._handshake, args=(connection,), daemon=True).start()

    def _handshake(self, connection: Connection) -> None:
        is_admitted = False
        with contextlib.suppress(OSError):
            connection.check_replacement(self._name, self._description)
            is_admitted = True
        with self._lock:
            self._handshakes.remove(connection)
            if is_admitted and not self._closed.is_set():
                self._waiting.append(connection)
            else:
                connection.stream.close()


class Invitation(NamedTuple):
    connection: Connection
    nranks: int
    unique_id: allfold.UniqueId


class Search:
    """Waits at every rank that it finds on the hosts in ALLFOLD_JOIN, until one invites it.

    A rank that the job has dropped may still listen, or even answer, but it invites nobody.
    """

    def __init__(self, address: JobAddress, description: bytes) -> None:
        self._address = address
        self._description = description
        self._hosts = [host.strip(" []") for host in _variable("ALLFOLD_JOIN").split(",")]
        self._lock = threading.Lock()
        self._has_ended = False
        #: By the listener's name.
        self._waiting: dict[bytes, Connection] = {}
        self._failures: dict[str, OSError] = {}
        self._outcomes: queue.SimpleQueue[Invitation | Exception] = queue.SimpleQueue()

    def run(self, timeout: float) -> Invitation:
        """Only once."""
        try:
            outcome = self._await_outcome(timeout)
        finally:
            with self._lock:
                self._end()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _await_outcome(self, timeout: float) -> Invitation | Exception:
        start = last_answered = time.monotonic()
        while True:
            now = time.monotonic()
            if self._waiting:
                last_answered = now
                if now - start > timeout:
                    message = f"the job did not admit this replacement within {timeout:g} s"
                    return allfold.TimeoutError(message)
            elif now - last_answered > _SECONDS_TO_FIND_JOB:
                return self._why_not_found()
            for place in self._address.places(self._hosts):
                threading.Thread(target=self._try, args=(place,), daemon=True).start()
            with contextlib.suppress(queue.Empty):
                return self._outcomes.get(timeout=_SECONDS_BETWEEN_SEARCHES)

    def _try(self, place: str) -> None:
        try:
            with contextlib.ExitStack() as unless_invited:
                stream = unless_invited.enter_context(self._address.connect(place))
                if invitation := self._wait_at(Connection(stream, self._address)):
                    unless_invited.pop_all()
                    self._outcomes.put(invitation)
        except OSError as error:
            host = place if self._address.port else self._hosts[0]
            if not isinstance(self._failures.get(host), _SecretsDiffer):
                self._failures[host] = error
        except Exception as error:
            self._outcomes.put(error)

    def _wait_at(self, connection: Connection) -> Invitation | None:
        name = connection.introduce(self._description)
        with self._lock:
            if self._has_ended or name in self._waiting:
                return None
            self._waiting[name] = connection
        try:
            connection.ask_to_join()
            invitation = Invitation(connection, *connection.await_invitation())
        finally:
            with self._lock:
                del self._waiting[name]
        with self._lock:
            is_first = not self._has_ended
            self._end()
        return invitation if is_first else None

    def _end(self) -> None:
        """With the lock held."""
        self._has_ended = True
        for each in self._waiting.values():
            _shut_down(each.stream)

    def _why_not_found(self) -> allfold.Error:
        failures = dict.fromkeys(self._hosts, "no answer") | self._failures
        for host, failure in failures.items():
            if isinstance(failure, _SecretsDiffer):
                return allfold.MismatchError(
                    f"the job that listens at {host} has another secret or user than this "
                    "replacement; give both the same ALLFOLD_SECRET"
                )
        causes = "; ".join(f"{host}: {failure}" for host, failure in failures.items())
        hint = "" if self._address.port else "; a job on other hosts needs ALLFOLD_JOIN_PORT"
        return allfold.PeerLostError(
            f"this replacement found no job to join, which may have ended ({causes}){hint}"
        )
