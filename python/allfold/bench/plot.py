"""The report as a picture: for each series, time by size, and the ratios to the peers."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from allfold.bench import analysis
from allfold.bench.errors import RefusedError
from allfold.bench.report import Measurement, Report
from allfold.bench.sizes import format_size

_PANEL_INCHES = (6, 3.6)
_MOST_ROWS = 64
_NAMES = {"mpi": "best MPI", "nccl": "NCCL", "nccl-tuned": "tuned NCCL", "gloo": "Gloo"}
_COLOURS = {"mpi": "C1", "nccl": "C2", "nccl-tuned": "C4", "gloo": "C3"}


def check_name(path: str) -> None:
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise RefusedError(f"--plot: {path} does not end in .png, .svg or .pdf")


def _label(axes: Axes, title: str, quantity: str) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda size, _: format_size(int(size)))
    axes.set(title=title, xlabel="size", ylabel=quantity)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")


def _draw_times(axes: Axes, report: Report, results: list[Measurement]) -> None:
    """Times from different runs drift apart, so Allfold's are those taken beside the peer's."""
    ours = {result.call.bytes: result.allfold.time_us for result in results}
    floor: dict[int, float] = {}
    for kind in reversed(analysis.peer_kinds(report)):
        best = {call.bytes: each for call, each in analysis.against_best(report, results, kind)}
        if best:
            times = [each.timing.time_us for each in best.values()]
            axes.plot(list(best), times, f"{_COLOURS[kind]}.-", label=_NAMES[kind])
        ours |= {size: each.allfold_time_us for size, each in best.items()}
        floor |= {size: each.floor_us for size, each in best.items() if each.floor_us}
    axes.plot(list(ours), list(ours.values()), "C0.-", label="Allfold")
    if floor:
        axes.plot(list(floor), list(floor.values()), "k:", label="floor")
    axes.set_yscale("log")
    _label(axes, analysis.full_title(results[0].call), "time (µs)")


def _draw_ratios(axes: Axes, report: Report, results: list[Measurement]) -> None:
    for kind in analysis.peer_kinds(report):
        if best := analysis.against_best(report, results, kind):
            sizes, ratios = [call.bytes for call, _ in best], [each.ratio for _, each in best]
            colour = _COLOURS[kind]
            axes.plot(sizes, [each.median for each in ratios], f"{colour}.-", label=_NAMES[kind])
            lower = [each.lower_quartile for each in ratios]
            upper = [each.upper_quartile for each in ratios]
            axes.fill_between(sizes, lower, upper, color=colour, alpha=0.2, linewidth=0)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_ylim(bottom=0)
    _label(axes, "median and quartiles", "peer's time / Allfold's")


def _draw_matrix(axes: Axes, matrix: analysis.Matrix) -> None:
    cells = [[each or float("nan") for each in row] for row in matrix.gb_per_s]
    axes.figure.colorbar(axes.imshow(cells, vmin=0), label="GB/s")
    axes.set(title=f"{format_size(matrix.bytes)} of {matrix.dtype}", xlabel="to", ylabel="from")
    axes.locator_params(integer=True)


def save(report: Report, path: str) -> None:
    matrices = analysis.matrices(report)
    series = [each for each in analysis.series(report).values() if each[0].call.bytes]
    rows = len(matrices or series)
    if not 0 < rows <= _MOST_ROWS:
        raise RefusedError(
            f"--plot draws 1 to {_MOST_ROWS} series of sizes, and this run has {rows}"
        )
    columns = 2 if report.peers and not matrices else 1
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * columns, height * rows + 0.4), layout="constrained")
    machine = report.machine
    hardware = machine.gpu.name if machine.gpu else f"{machine.cores} cores of {machine.cpu}"
    figure.suptitle(f"{report.settings.ranks} ranks on {hardware}")
    for row, panels in enumerate(figure.subplots(rows, columns, squeeze=False)):
        if matrices:
            _draw_matrix(panels[0], matrices[row])
        else:
            for axes, draw in zip(panels, (_draw_times, _draw_ratios), strict=False):
                draw(axes, report, series[row])
    figure.savefig(path, dpi=110)
