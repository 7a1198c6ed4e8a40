"""How a replacement finds a running job, and gets the unique id for a `grow`.

On each host, whichever rank can bind the job's address listens there, and another takes over when
that one dies. So no process has to outlive the others. The exchange is:

    rank         a random challenge
    replacement  a random nonce, and a proof that it holds the job's secret
    rank         whether the proof is right, and then the job's description, sealed
    replacement  one byte, if its own description is the same
    rank         before its next step: the new size and the unique id, sealed
"""

import collections
import contextlib
import errno
import hashlib
import hmac
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import allfold
from allfold.torch._elastic.description import DESCRIPTION_BYTES, require_equal

_DIGEST_BYTES = 32
_YES, _NO = b"\1", b"\0"
_INVITATION = struct.Struct("!I128s")
_MOST_HANDSHAKES = 64
_SECONDS_FOR_HANDSHAKE = 5.0
_SECONDS_BETWEEN_TRIES = 0.1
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
    """A TCP port on each of the job's hosts, or without one a Unix socket that has no file."""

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
            return socket.create_server(self._unix_name(), family=socket.AF_UNIX)
        if _variable("ALLFOLD_INTERFACE") == "lo":
            return socket.create_server(("127.0.0.1", self.port))
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", self.port), family=family, dualstack_ipv6=both)

    def connect(self, host: str) -> socket.socket:
        if self.port is not None:
            return socket.create_connection((host, self.port), _SECONDS_FOR_HANDSHAKE)
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(_SECONDS_FOR_HANDSHAKE)
            stream.connect(self._unix_name())
            return stream.dup()

    def _unix_name(self) -> str:
        return "\0allfold-join-" + self.sign(b"name").hex()[:32]


class Connection:
    """Between a replacement and the rank that listens. Any failure is an OSError."""

    def __init__(self, stream: socket.socket, address: JobAddress) -> None:
        _sockets.add(stream)
        stream.settimeout(_SECONDS_FOR_HANDSHAKE)
        self.stream = stream
        self._address = address
        self._session = b""

    def check_replacement(self, description: bytes) -> None:
        self._require_own_user()
        challenge = os.urandom(_DIGEST_BYTES)
        self.stream.sendall(challenge)
        proof = self._start_session(challenge, self._receive(_DIGEST_BYTES))
        if not hmac.compare_digest(proof, self._receive(_DIGEST_BYTES)):
            self.stream.sendall(_NO)
            raise _SecretsDiffer
        self.stream.sendall(_YES + self._seal(b"description", description))
        self._receive(1)

    def introduce(self, description: bytes) -> None:
        """Raises MismatchError if the job has another description."""
        self._require_own_user()
        nonce = os.urandom(_DIGEST_BYTES)
        self.stream.sendall(nonce + self._start_session(self._receive(_DIGEST_BYTES), nonce))
        if self._receive(1) != _YES:
            raise _SecretsDiffer
        theirs = self._receive_sealed(b"description", DESCRIPTION_BYTES)
        require_equal("the job", theirs, "this replacement", description)
        self.stream.sendall(_YES)

    def invite(self, nranks: int, unique_id: allfold.UniqueId) -> None:
        self.stream.sendall(self._seal(b"invitation", _INVITATION.pack(nranks, bytes(unique_id))))

    def await_invitation(self, timeout: float) -> tuple[int, allfold.UniqueId]:
        self.stream.settimeout(min(timeout, threading.TIMEOUT_MAX))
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
                # Another rank has the address, or descriptors or threads are short.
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
            connection.check_replacement(self._description)
            is_admitted = True
        with self._lock:
            self._handshakes.remove(connection)
            if is_admitted and not self._closed.is_set():
                self._waiting.append(connection)
            else:
                connection.stream.close()


def find_job(address: JobAddress, description: bytes) -> Connection:
    """A connection to one of the hosts in ALLFOLD_JOIN, on which an invitation will come."""
    hosts = [host.strip(" []") for host in _variable("ALLFOLD_JOIN").split(",")]
    deadline = time.monotonic() + _SECONDS_TO_FIND_JOB
    failures: dict[str, OSError] = {}
    while time.monotonic() < deadline:
        for host in hosts:
            try:
                with contextlib.ExitStack() as unless_found:
                    stream = unless_found.enter_context(address.connect(host))
                    connection = Connection(stream, address)
                    connection.introduce(description)
                    unless_found.pop_all()
                    return connection
            except OSError as error:
                failures[host] = error
        time.sleep(_SECONDS_BETWEEN_TRIES)
    for host, failure in failures.items():
        if isinstance(failure, _SecretsDiffer):
            raise allfold.MismatchError(
                f"the job that listens at {host} has another secret or user than this "
                "replacement; give both the same ALLFOLD_SECRET"
            )
    causes = "; ".join(f"{host}: {failure}" for host, failure in failures.items())
    hint = "" if address.port else "; a job on other hosts needs ALLFOLD_JOIN_PORT"
    raise allfold.PeerLostError(
        f"this replacement found no job to join, which may have ended ({causes}){hint}"
    )
