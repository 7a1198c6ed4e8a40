"""Runs a plan on forked ranks, and collects what they report."""

import json
import mmap
import os
import select
import signal
import time
import traceback

import allfold
from chaos.rank import Rank

TIMEOUT = 30


def _run_rank(plan, rank, network, notice, pipe):
    def report(what, **facts):
        os.write(pipe, json.dumps({"rank": rank, "what": what, **facts}).encode() + b"\n")

    def cut():
        if plan.blocked and not notice[1]:
            notice[1] = 1
            report("cut")
            while not notice[2]:
                time.sleep(0.002)

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        network.move_to(plan.hosts[rank])
        os.environ["ALLFOLD_HEARTBEAT"] = "2" if plan.blocked else "10"
        if rank == 0:
            notice[8:136] = bytes(allfold.get_unique_id())
            notice[0] = 1
        while not notice[0]:
            time.sleep(0.002)
        unique_id = allfold.UniqueId.from_bytes(notice[8:136])
        size = len(plan.hosts)
        comm = allfold.Communicator.init(size, rank, unique_id, device="cpu", timeout=TIMEOUT)
        notice[200 + rank] = 1
        # Ranks may end at once, but the network fails only after set-up.
        while plan.blocked and not all(notice[200 : 200 + size]):
            time.sleep(0.002)
        try:
            Rank(plan, rank, comm, report, cut).run()
        except allfold.Error:
            report("ending")
    except BaseException:
        report("crashed", text=traceback.format_exc()[-1000:])
    finally:
        os._exit(0)


def run_job(plan, network):
    """Returns the ranks' reports, with "hung" or "crashed" for a rank that did."""
    notice = mmap.mmap(-1, 4096)
    reading, writing = os.pipe()
    running = {}
    for rank in range(len(plan.hosts)):
        running[rank] = os.fork()
        if running[rank] == 0:
            _run_rank(plan, rank, network, notice, writing)
    os.close(writing)
    events, rest, ending = [], b"", set()
    deadline, mending = time.monotonic() + 2 * TIMEOUT, None
    while True:
        is_over = running.keys() <= ending or time.monotonic() > deadline
        data = os.read(reading, 1 << 20) if select.select([reading], [], [], 0.01)[0] else b""
        *lines, rest = (rest + data).split(b"\n")
        events += map(json.loads, lines)
        ending = {event["rank"] for event in events if event["what"] == "ending"}
        if is_over and not data:
            break
        if notice[1] and not notice[2]:
            for pair in plan.blocked:
                network.block(*pair)
            notice[2] = 1
            mending = plan.mended_after and time.monotonic() + plan.mended_after
        if mending and time.monotonic() > mending:
            network.mend()
            mending = None
        for rank, pid in list(running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del running[rank]
                code = os.waitstatus_to_exitcode(status)
                if code not in (0, -signal.SIGKILL, -signal.SIGALRM):
                    events.append({"rank": rank, "what": "crashed", "text": f"status {code}"})
    for rank, pid in running.items():
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        if rank not in ending:
            events.append({"rank": rank, "what": "hung"})
    os.close(reading)
    if plan.blocked:
        network.mend()
    return events
