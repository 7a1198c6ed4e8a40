"""The report as text. As in nccl-tests, every line but a row of the main table starts with #."""

from collections.abc import Iterator, Sequence

from allfold.bench import analysis
from allfold.bench.hosts import format_layout
from allfold.bench.report import Call, Comparison, Measurement, Report, Rounding, Timing
from allfold.bench.sizes import format_size

Row = Sequence[object]


def number(value: float | None) -> str:
    """Three significant digits or more, without an exponent."""
    if value is None:
        return "-"
    decimals = sum(value < limit for limit in (100, 10, 1))
    return f"{value:.{decimals}f}"


def _aligned(headings: Sequence[Row], rows: Sequence[Row], row_mark: str = "#") -> Iterator[str]:
    cells = [[str(cell) for cell in row] for row in (*headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for index, row in enumerate(cells):
        text = "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
        yield f"{'#' if index < len(headings) else row_mark} {text}".rstrip()


def _heading(report: Report) -> Iterator[str]:
    settings, machine = report.settings, report.machine
    hardware = f"{machine.cpu}, {machine.cores} cores, {machine.instruction_set}"
    if gpu := machine.gpu:
        hardware = f"{gpu.count} x {gpu.name}{' under MPS' if gpu.mps else ''}"
    hosts = (
        f"{format_layout(settings.hosts or [0])} on {'simulated ' * settings.simulate_hosts}hosts"
    )
    facts = [
        f"{settings.ranks} ranks as {'threads' if settings.threads else 'processes'}",
        *([hosts] if settings.spans_hosts else []),
        f"{settings.buffers} buffers",
        *(["CUDA graphs"] if settings.graph else []),
        *(["a kernel between calls"] if settings.kernel_between else []),
    ]
    yield f"# Allfold {report.allfold_version} on {hardware}: {', '.join(facts)}"
    for peer in report.peers:
        yield f"# Peer: {peer.name}{f' ({peer.library})' if peer.library else ''}"
        if peer.set_up_us and report.set_up_us:
            ours, theirs = number(report.set_up_us / 1e3), number(peer.set_up_us / 1e3)
            yield f"# Set-up: Allfold {ours} ms, the peer {theirs} ms"


def _nccl_tests_cells(timing: Timing | None) -> Row:
    if timing is None:
        return ["-"] * 4
    wrong = "N/A" if timing.wrong is None else timing.wrong
    return [*map(number, (timing.time_us, timing.algbw_gb_per_s, timing.busbw_gb_per_s)), wrong]


def _main_row(results: list[Measurement], forms: int) -> Row:
    """A run that ended early has fewer results of a size than it has forms."""
    call = results[0].call
    timings = [results[form].allfold if form < len(results) else None for form in range(forms)]
    choices = [f"{each.algorithm}/{each.protocol}" for each in timings if each and each.algorithm]
    return [
        *(call.bytes, call.count, call.dtype or "none", call.op or "none"),
        -1 if call.root is None else call.root,
        *(cell for timing in timings for cell in _nccl_tests_cells(timing)),
        *(number(timing.p99_us if timing else None) for timing in timings),
        ",".join(dict.fromkeys(choices)) or "-",
    ]


def _main_table(results: list[Measurement]) -> Iterator[str]:
    by_size = list(analysis.grouped(results, lambda call: call.bytes).values())
    forms = ["in" if form.call.in_place else "out" for form in by_size[0]]
    columns = [("size", "(B)"), ("count", "(elements)"), ("type", ""), ("redop", ""), ("root", "")]
    for form in forms:
        columns += [("time", f"{form} (us)"), ("algbw", "(GB/s)"), ("busbw", "(GB/s)")]
        columns += [("#wrong", "")]
    columns += [*(("p99", f"{form} (us)") for form in forms), ("algorithm", "/protocol")]
    rows = [_main_row(each, len(forms)) for each in by_size]
    yield f"# {analysis.title(results[0].call)}"
    yield from _aligned(list(zip(*columns, strict=True)), rows, row_mark=" ")


def _receivers_table(results: list[Measurement]) -> Iterator[str]:
    receivers = results[0].allfold.receivers or []
    yield "# Bandwidth of each receiving rank (GB/s), counting all of its receives"
    heading = ["size", *(f"rank {each.rank} (x{each.messages})" for each in receivers)]
    rows = [
        [format_size(result.call.bytes)]
        + [number(each.gb_per_s) for each in result.allfold.receivers or ()]
        for result in results
    ]
    yield from _aligned([heading], rows)


def _shares(rounding: Rounding | None) -> list[str]:
    if rounding is None:
        return ["-", "-"]
    counts = (rounding.inexact, rounding.size_dependent)
    return [f"{count / rounding.elements:.1%}" if count else "0" for count in counts]


def _comparison_row(report: Report, call: Call, best: Comparison, ours: Timing) -> Row:
    ratio, theirs = best.ratio, best.timing
    rounding = zip(_shares(ours.rounding), _shares(theirs.rounding), strict=True)
    return [
        format_size(call.bytes),
        *map(number, (best.allfold_time_us, theirs.time_us, best.floor_us)),
        f"{ratio.median:.2f}",
        f"{ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f}",
        *([cell for both in rounding for cell in both] if theirs.rounding else []),
        *([] if theirs.wrong is None else [theirs.wrong]),
        report.peers[best.peer].name,
    ]


def _comparison_table(report: Report, results: list[Measurement], kind: str) -> Iterator[str]:
    name = analysis.full_title(results[0].call)
    best = analysis.against_best(report, results, kind)
    if not best:
        yield f"# {name}: no comparison with {kind}"
        return
    theirs = best[0][1].timing
    columns = [("size", ""), ("allfold", "(us)"), (kind, "(us)"), ("floor", "(us)")]
    columns += [("ratio", ""), ("spread", "")]
    if theirs.rounding:
        columns += [(what, who) for what in ("inexact", "by size") for who in ("allfold", kind)]
    columns += [*([] if theirs.wrong is None else [("#wrong", kind)]), ("peer", "")]
    ours = {result.call.bytes: result.allfold for result in results}
    rows = [_comparison_row(report, call, each, ours[call.bytes]) for call, each in best]
    summary = analysis.summarise(best, kind)
    yield f"# {name}, against {kind} (a ratio above 1: Allfold is faster)"
    yield from _aligned(list(zip(*columns, strict=True)), rows)
    yield (
        f"# Geometric mean {summary.geometric_mean_ratio:.2f}; "
        f"lowest {summary.lowest_ratio:.2f}, at {format_size(summary.lowest_ratio_bytes)}"
    )


def _cost_table(report: Report, results: list[Measurement]) -> Iterator[str]:
    """All libraries side by side, with what a call costs their hosts."""
    names = ["allfold", *(peer.kind for peer in report.peers)]
    by_size = [
        {0: result.allfold} | {each.peer + 1: each.timing for each in result.comparisons}
        for result in results
    ]
    fields = {"time_us": "time", "cpu_us": "CPU", "background_cpu_us": "background"}
    if results[0].allfold.caller_us is not None:
        fields["caller_us"] = "caller"
    columns = [(field, library) for field in fields for library in range(len(names))]
    headings = [
        ["size", *(fields[field] for field, _ in columns)],
        ["", *(names[library] for _, library in columns)],
    ]
    rows = [
        [format_size(result.call.bytes)]
        + [number(getattr(timings.get(library), field, None)) for field, library in columns]
        for result, timings in zip(results, by_size, strict=True)
    ]
    yield f"# {analysis.full_title(results[0].call)}: the cost of a call (us)"
    yield from _aligned(headings, rows)


def _matrix_table(matrix: analysis.Matrix) -> Iterator[str]:
    yield f"# Each link alone (GB/s), {format_size(matrix.bytes)} of {matrix.dtype}"
    rows = [
        [sender]
        + [number(each) + "*" * ((sender, to) in matrix.slow_links) for to, each in enumerate(row)]
        for sender, row in enumerate(matrix.gb_per_s)
    ]
    yield from _aligned([["from\\to", *range(len(rows))]], rows)
    links = ", ".join(f"{sender}>{receiver}" for sender, receiver in matrix.slow_links)
    yield f"# Slow links (*, under {analysis.SLOW:.0%} of the median): {links or 'none'}"
    yield f"# Slow ranks: {', '.join(map(str, matrix.slow_ranks)) or 'none'}"


def _sections(report: Report) -> Iterator[Iterator[str]]:
    yield _heading(report)
    for results in analysis.grouped(report.results, analysis.title).values():
        if not (report.settings.matrix and results[0].call.pairs):
            yield _main_table(results)
            if results[0].call.pairs:
                yield _receivers_table(results)
        for form in analysis.grouped(results, analysis.full_title).values():
            for kind in analysis.peer_kinds(report):
                yield _comparison_table(report, form, kind)
            if report.settings.spans_hosts and not report.settings.matrix:
                yield _cost_table(report, form)
    yield from map(_matrix_table, analysis.matrices(report))
    checked = sum(result.allfold.checked or 0 for result in report.results)
    wrong = sum(result.allfold.wrong or 0 for result in report.results)
    outcome = "OK" if report.passed else "FAILED"
    yield iter([f"# Checked {checked:,} elements: {wrong:,} wrong. {outcome}"])


def text(report: Report) -> str:
    return "\n#\n".join("\n".join(section) for section in _sections(report)) + "\n"
