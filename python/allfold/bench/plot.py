"""The report as a picture: for each series, time by size, and the ratios to the peers."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from allfold.bench import analysis
from allfold.bench.errors import RefusedError
from allfold.bench.report import Comparison, Report, Result
from allfold.bench.sizes import format_size

_PANEL_INCHES = (6, 3.6)
_MOST_ROWS = 64


def check_name(path: str) -> None:
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise RefusedError(f"--plot: {path} does not end in .png, .svg or .pdf")


def _against(results: list[Result], peer: int) -> tuple[list[int], list[Comparison]]:
    found = [
        (result.call.bytes, each)
        for result in results
        for each in result.comparisons
        if each.peer == peer
    ]
    return [size for size, _ in found], [each for _, each in found]


def _label(axes: Axes, title: str, quantity: str) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda size, _: format_size(int(size)))
    axes.set(title=title, xlabel="size", ylabel=quantity)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")


def _draw_times(axes: Axes, report: Report, results: list[Result]) -> None:
    sizes = [result.call.bytes for result in results]
    axes.plot(sizes, [result.allfold.time_us for result in results], "C0.-", label="Allfold")
    for index, peer in enumerate(report.peers):
        sizes, found = _against(results, index)
        if found:
            times = [each.timing.time_us for each in found]
            axes.plot(sizes, times, f"C{index + 1}.-", label=peer.name)
        if found and index == 0:
            axes.plot(sizes, [each.floor_us or 0 for each in found], "k:", label="floor")
    axes.set_yscale("log")
    _label(axes, analysis.full_title(results[0].call), "time (µs)")


def _draw_ratios(axes: Axes, report: Report, results: list[Result]) -> None:
    for index, peer in enumerate(report.peers):
        sizes, found = _against(results, index)
        if found:
            ratios, colour = [each.ratio for each in found], f"C{index + 1}"
            axes.plot(sizes, [each.median for each in ratios], f"{colour}.-", label=peer.name)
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
