"""The report for programs: JSON and CSV."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import asdict

from allfold.bench import analysis
from allfold.bench.report import FORMAT, FORMAT_VERSION, Measurement, Report, Timing

# New columns go at the end.
_COLUMNS = [
    "collective",
    "dtype",
    "op",
    "root",
    "pairs",
    "in_place",
    "bytes",
    "count",
    "ranks",
    "device",
    "contender",
    "time_us",
    "p99_us",
    "algbw_gb_per_s",
    "busbw_gb_per_s",
    "algorithm",
    "protocol",
    "checked",
    "wrong",
    "elements",
    "inexact",
    "size_dependent",
    "allfold_time_us",
    "floor_us",
    "ratio",
    "ratio_lower_quartile",
    "ratio_upper_quartile",
    "caller_us",
    "cpu_us",
    "background_cpu_us",
]


def json_text(report: Report) -> str:
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **asdict(report),
        "summaries": [asdict(summary) for summary in analysis.summaries(report)],
        "matrices": [asdict(matrix) for matrix in analysis.matrices(report)],
    }
    return json.dumps(document, indent=1) + "\n"


def _rows(report: Report, result: Measurement) -> Iterator[dict[str, object]]:
    """One for Allfold, then one for each peer."""

    def row(contender: str, timing: Timing) -> dict[str, object]:
        return {
            **asdict(result.call),
            **asdict(timing),
            **(asdict(timing.rounding) if timing.rounding else {}),
            "pairs": " ".join(f"{sender}>{to}" for sender, to in result.call.pairs or ()),
            "in_place": int(result.call.in_place),
            "ranks": report.settings.ranks,
            "device": report.settings.device,
            "contender": contender,
        }

    yield row("allfold", result.allfold)
    for each in result.comparisons:
        yield row(report.peers[each.peer].name, each.timing) | {
            "allfold_time_us": each.allfold_time_us,
            "floor_us": each.floor_us,
            "ratio": each.ratio.median,
            "ratio_lower_quartile": each.ratio.lower_quartile,
            "ratio_upper_quartile": each.ratio.upper_quartile,
        }


def csv_text(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for result in report.results:
        writer.writerows(_rows(report, result))
    return text.getvalue()
