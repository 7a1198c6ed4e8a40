"""One rank's program: it runs the plan's steps, checks them against the oracle, and carries on."""

import contextlib
import ctypes
import os
import signal
import threading
import time

import numpy as np

import allfold
from conformance import oracle


class Rank:
    """`members` are the ranks of the communicator in use, by their first numbers."""

    def __init__(self, plan, rank, comm, report, cut):
        self.plan, self.rank, self.comm, self.report, self.cut = plan, rank, comm, report, cut
        self.members = list(range(len(plan.hosts)))
        self.step = 0
        self.shrinks = 0

    def values(self, index, call, rank, pieces):
        """Any bits at all, which differ from step to step."""
        dtype = oracle.DTYPES[call.dtype]
        draw = np.random.default_rng([self.plan.seed, self.step, index, rank])
        raw = np.frombuffer(draw.bytes(pieces * call.count * dtype.itemsize), np.uint8)
        return (raw % 2 if call.dtype == "bool" else raw.copy()).view(dtype)

    def start(self, comm, members, index, call):
        """Makes the call. Returns its output, and a function that gives the right one."""
        size, own, kind = len(members), comm.rank, call.kind
        root, peer = call.root % size, call.peer % size
        op = getattr(allfold, call.op.upper().replace("BIT_", "B"))
        pieces = size if kind in ("reduce_scatter", "alltoall", "scatter") else 1
        gathers = kind in ("allgather", "gather", "alltoall")
        send = self.values(index, call, self.rank, pieces)
        recv = np.zeros(call.count * (size if gathers else 1), send.dtype)
        mine = slice(own * call.count, (own + 1) * call.count) if pieces > 1 else slice(None)

        def of(rank):
            return self.values(index, call, members[rank], pieces)[mine]

        def everyone():
            return [of(rank) for rank in range(size)]

        if kind == "barrier":
            comm.barrier()
            return None
        if kind in ("ring", "message"):
            source, target = (
                ((own - 1) % size, (own + 1) % size) if kind == "ring" else (root, peer)
            )
            with allfold.group():
                if kind == "ring" or own == source:
                    comm.send(send, target)
                if kind == "ring" or own == target:
                    comm.recv(recv, source)
            return (recv, lambda: of(source)) if kind == "ring" or own == target else None
        reduces = "reduce" in kind
        rooted = {"root": root} if kind in ("reduce", "broadcast", "gather", "scatter") else {}
        getattr(comm, kind)(send, recv, *[op] * reduces, **rooted)
        if kind in ("reduce", "gather") and own != root:
            return None
        if reduces:
            return recv, lambda: oracle.reduce(everyone(), call.op)
        return recv, (lambda: np.concatenate(everyone())) if gathers else (lambda: of(root))

    def run_calls(self, comm, members, step):
        is_group = step.form in ("group", "async")
        with self.blaming(members):
            with (
                allfold.group(blocking=step.form == "group")
                if is_group
                else contextlib.nullcontext() as request
            ):
                results = [self.start(comm, members, *each) for each in enumerate(step.calls)]
            if step.form == "async":
                request.wait()
        for output, expected in filter(None, results):
            if output.tobytes() != expected().tobytes():
                self.report("wrong", step=self.step, members=members)

    def run_step(self, step):
        if step.form != "split":
            return self.run_calls(self.comm, self.members, step)
        color = self.comm.rank % 2
        with self.blaming(self.members):
            half = self.comm.split(color, 0)
        with half:
            self.run_calls(half, self.members[color::2], step)
        with self.blaming(self.members):
            return self.comm.barrier()

    @contextlib.contextmanager
    def blaming(self, members, what="error"):
        try:
            yield
        except allfold.Error as error:
            blamed = [members[rank] if rank < len(members) else -1 for rank in error.ranks]
            kind = type(error).__name__
            facts = {"step": self.step, "shrinks": self.shrinks, "text": str(error)}
            self.report(what, kind=kind, blamed=blamed, **facts)
            raise

    def shrink(self, check_retry):
        self.report("shrinking", step=self.step, shrinks=self.shrinks)
        if self.shrinks == 0 and self.rank in self.plan.killed_in_shrink:
            signal.setitimer(signal.ITIMER_REAL, self.plan.killed_in_shrink[self.rank])
        with self.blaming(self.members, "refused"), self.comm as failed:
            self.comm = failed.shrink(check_retry=check_retry)
        parent = self.members
        self.members = [parent[each.old_rank] for each in self.comm.survivors]
        self.shrinks += 1
        self.report("shrunk", shrinks=self.shrinks, parent=parent, to=self.members)

    def catch_up(self):
        latest = np.array([self.step])
        with self.blaming(self.members):
            self.comm.allreduce(latest, latest, allfold.MAX)
        self.step = int(latest[0])

    def end(self, how):
        self.report("ending")
        if how.startswith("abort"):
            self.comm.abort()
        if how == "abort":
            # Until it destroys the communicator, the others' shrink waits for it.
            time.sleep(0.6)
        if how in ("abort", "destroy"):
            self.comm.destroy()
            signal.pause()
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exit":
            ctypes.CDLL(None).exit(0)
        os._exit(0)

    def run(self):
        ending = self.plan.endings.get(self.rank)
        is_armed = is_behind = False
        while self.step < len(self.plan.steps):
            try:
                if is_behind:
                    self.catch_up()
                    is_behind = False
                if self.step >= self.plan.cut_step:
                    self.cut()
                if ending and "soon" in ending.how and self.step >= ending.step and not is_armed:
                    is_armed = True
                    if ending.how == "kill soon":
                        signal.setitimer(signal.ITIMER_REAL, ending.delay)
                    else:
                        threading.Timer(ending.delay, self.comm.abort).start()
                self.run_step(self.plan.steps[self.step])
            except allfold.Error:
                if is_armed:
                    self.end("_exit")
                # The last step of a loop is another call, and a rank that is there cannot repeat.
                is_behind = not (self.plan.is_loop and self.shrinks == 0)
                self.shrink(check_retry=not is_behind)
                if not is_behind and self.step == len(self.plan.steps) - 1:
                    self.comm.abort()
                    self.report("gave up")
                continue
            if self.shrinks > 0:
                self.report("trained", members=self.members)
            if ending and "soon" not in ending.how and self.step >= ending.step:
                self.end(ending.how)
            self.step += 1
        self.report("finished", members=self.members)
        self.comm.destroy()
