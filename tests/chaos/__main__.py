import collections
import multiprocessing
import sys

from chaos.job import run_job
from chaos.plan import MOST_HOSTS, make_plan
from chaos.verdict import find_faults
from net.network import Namespaces


def work(seeds, results):
    with Namespaces(MOST_HOSTS) as network:
        for seed in iter(seeds.get, None):
            plan = make_plan(seed)
            events = run_job(plan, network)
            results.put((plan, events, list(find_faults(plan, events))))


def main(runs, first_seed=0, at_once=4):
    context = multiprocessing.get_context("fork")
    seeds, results = context.SimpleQueue(), context.SimpleQueue()
    workers = [context.Process(target=work, args=(seeds, results)) for _ in range(at_once)]
    waiting = iter([*range(first_seed, first_seed + runs), *[None] * at_once])
    for worker in workers:
        worker.start()
        seeds.put(next(waiting))
    tally = collections.Counter(faulty=0)
    for _ in range(runs):
        plan, events, faults = results.get()
        seeds.put(next(waiting))
        seen = {event.get("kind", event["what"]) for event in events}
        tally.update(seen & {"PeerLostError", "AbortedError", "MismatchError", "shrunk"})
        tally.update(
            programs=1,
            across_hosts=len(set(plan.hosts)) > 1,
            with_ending=bool(plan.endings),
            with_cut=bool(plan.blocked),
            shrink_refused=any(event["what"] == "refused" for event in events),
            faulty=bool(faults),
        )
        for kind, evidence in faults[:3]:
            print(f"seed {plan.seed}: {kind}: {evidence}", flush=True)
        if faults and runs == 1:
            print(plan, *events, sep="\n")
    for worker in workers:
        worker.join()
    print(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
    return tally["faulty"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
