"""Holds what the ranks reported against what the plan allows."""

import itertools


def _needs(step, size, rank):
    return any(
        call.kind != "message" or rank in (call.root % size, call.peer % size)
        for call in step.calls
    )


def _first_step_that_may_fail(plan):
    """A rank that ends between steps has done its part in all steps before."""
    size = len(plan.hosts)
    firsts = [0 if plan.blocked else len(plan.steps)]
    for rank, ending in plan.endings.items():
        start = ending.step if "soon" in ending.how else ending.step + 1
        later = range(start, len(plan.steps))
        firsts += [index for index in later if _needs(plan.steps[index], size, rank)]
    return min(firsts)


def _check_errors(plan, of):
    cut_hosts = set(itertools.chain(*plan.blocked))
    guilty = {*plan.endings, *plan.killed_in_shrink}
    guilty |= {rank for rank, host in enumerate(plan.hosts) if host in cut_hosts}
    # A rank that has ended its program, or could not go on, is missed by those that still call.
    guilty |= {event["rank"] for event in of("gave up") + of("refused")}
    gone = {event["rank"] for event in of("finished")}
    # A rank may be killed between the end of its shrink and its report of that.
    retried_steps = {event["step"] for event in of("shrinking") if event["shrinks"] == 0}
    for error in of("error"):
        blamed = set(error["blamed"])
        allowed = guilty | (gone if error["shrinks"] else set())
        if error["kind"] == "PeerLostError":
            allowed.discard(error["rank"])
        if error["kind"] == "MismatchError":
            if not plan.is_loop or len(retried_steps) < 2:
                yield "needless mismatch", error
        elif error["kind"] not in ("PeerLostError", "AbortedError"):
            yield "hang" if error["kind"] == "TimeoutError" else "wrong error", error
        elif not blamed or not blamed <= allowed:
            yield "wrong blame", error
        if error["shrinks"] == 0 and error["step"] < _first_step_that_may_fail(plan):
            yield "needless failure", error


def _check_groups(plan, of):
    groups = {frozenset(event["members"]) for event in of("trained")}
    if any(not (a <= b or b <= a) for a, b in itertools.combinations(groups, 2)):
        yield "second group", sorted(map(sorted, groups))
    victims = {*plan.endings, *plan.killed_in_shrink}
    finished = {event["rank"]: event["members"] for event in of("finished")}
    spared = set(range(len(plan.hosts))) - victims
    for refusal in of("refused"):
        is_fair = plan.blocked and refusal["kind"] == "PeerLostError"
        if not is_fair and refusal["rank"] in spared:
            yield "shrink failed", refusal
    if not plan.blocked:
        for rank in spared - finished.keys():
            yield "did not finish", rank
        verdicts = {(event["shrinks"], *event["to"]) for event in of("shrunk")}
        if len(verdicts) != len({verdict[0] for verdict in verdicts}):
            yield "two verdicts", sorted(verdicts)
    elif not victims:
        for event in of("shrunk"):
            hosts = {plan.hosts[rank] for rank in event["to"]}
            dropped = set(event["parent"]) - set(event["to"]) - finished.keys()
            if any(plan.hosts[rank] in hosts for rank in dropped):
                yield "host split", event
        # If one path fails between two hosts alone, some side has the majority.
        if len(set(itertools.chain(*plan.blocked))) == 2 == len(set(plan.hosts)) and not finished:
            yield "nobody carried on", plan.blocked


def find_faults(plan, events):
    """Pairs of a kind of fault and its evidence."""

    def of(what):
        return [event for event in events if event["what"] == what]

    for what, fault in ("hung", "hang"), ("wrong", "wrong success"), ("crashed", "crash"):
        yield from ((fault, event) for event in of(what))
    yield from _check_errors(plan, of)
    yield from _check_groups(plan, of)
