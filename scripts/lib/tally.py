"""Prints `passed failed skipped` for a JUnit report of ctest or pytest.

A test that passed and left GoogleTest's own report cases/NAME.xml beside it counts as that
report's cases, so that a skipped case is never counted as passed.
"""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") in ("notrun", "disabled"):
        return "skipped"
    return "passed"


def tally(report: Path) -> Counter[str]:
    details = {path.stem: path for path in report.parent.glob("cases/*.xml")}
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if outcome(case) == "passed" and case.attrib["name"] in details:
            counts += tally(details[case.attrib["name"]])
        else:
            counts[outcome(case)] += 1
    return counts


if __name__ == "__main__":
    total = tally(Path(sys.argv[1]))
    print(total["passed"], total["failed"], total["skipped"])
