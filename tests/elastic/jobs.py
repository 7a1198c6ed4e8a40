"""Elastic jobs whose ranks are forked from a server that has imported PyTorch once."""

import contextlib
import os
import secrets
import socket
import traceback
from multiprocessing.connection import wait

import allfold
from pytorch.ranks import FORK_SERVER

#: Against hangs only.
DEADLINE = 90


def _serve(body, arguments, variables, pipe):
    os.environ.update(variables)
    try:
        pipe.send(("result", body(pipe, *arguments)))
    except Exception as error:
        pipe.send(("error", error, traceback.format_exc()))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Rank:
    """Runs `body(pipe, *arguments)`. What that sends on the pipe is a tuple with a label."""

    def __init__(self, body, arguments, variables):
        self.host = variables.get("ALLFOLD_HOST_ID")
        self.pipe, theirs = FORK_SERVER.Pipe()
        self.process = FORK_SERVER.Process(target=_serve, args=(body, arguments, variables, theirs))
        self.process.start()
        theirs.close()

    def receive(self):
        assert self.pipe.poll(DEADLINE), "a rank hangs"
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            return ("died",)

    def await_message(self, label):
        while (message := self.receive())[0] not in (label, "result", "error", "died"):
            pass
        assert message[0] == label, message[-1]
        return message[1]

    def result(self):
        return self.await_message("result")

    def error(self):
        return self.await_message("error")

    def kill(self):
        self.process.kill()
        self.process.join()


class Job(contextlib.AbstractContextManager):
    """`layout` has a letter for each rank, which names its host."""

    def __init__(self, layout, body, *arguments):
        self._body, self._arguments = body, arguments
        self._spans_hosts = len(set(layout)) > 1
        self._id = allfold.get_unique_id(local=not self._spans_hosts)
        self.variables = {"ALLFOLD_SIZE": str(len(layout)), "ALLFOLD_ID": self._id.hex()}
        if self._spans_hosts:
            self.variables |= {
                "ALLFOLD_INTERFACE": "lo",
                "ALLFOLD_JOIN_PORT": str(_free_port()),
                "ALLFOLD_SECRET": secrets.token_hex(),
            }
        self.ranks = []
        for rank, host in enumerate(layout):
            self._start(host, arguments, {"ALLFOLD_RANK": str(rank)})

    def replace(self, host="a", *, arguments=None, **variables):
        arguments = self._arguments if arguments is None else arguments
        return self._start(host, arguments, {"ALLFOLD_JOIN": "127.0.0.1"} | variables)

    def _start(self, host, arguments, variables):
        own = {"ALLFOLD_HOST_ID": host} if self._spans_hosts else {}
        self.ranks.append(Rank(self._body, arguments, self.variables | own | variables))
        return self.ranks[-1]

    def __exit__(self, *exception):
        for rank in self.ranks:
            rank.kill()
            rank.pipe.close()


def results(layout, body, *arguments):
    with Job(layout, body, *arguments) as job:
        return [rank.result() for rank in job.ranks]


def errors(layout, body, *arguments):
    with Job(layout, body, *arguments) as job:
        return [rank.error() for rank in job.ranks]


def messages(ranks):
    """Yields each rank with each message of its, for as long as `ranks` holds any."""
    while ranks:
        ready = wait([rank.pipe for rank in ranks], DEADLINE)
        assert ready, "the job hangs"
        for rank in [rank for rank in ranks if rank.pipe in ready]:
            if rank in ranks:
                yield rank, rank.receive()
