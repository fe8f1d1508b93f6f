"""Writes results as the JUnit XML that CI systems read."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from sglang_scheduler._conformance.runner import Result

# XML 1.0 forbids these characters even as references, and ElementTree writes them regardless.
_NOT_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(results: Sequence[Result], protocol: str) -> bytes:
    counts = Counter(result.outcome for result in results)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=f"sglang-scheduler check ({protocol})",
        tests=str(len(results)),
        failures=str(counts["failed"]),
        errors="0",
        skipped=str(counts["skipped"] + counts["known"]),
        time=f"{sum(result.duration_s for result in results):.3f}",
    )
    for result in results:
        topic, seconds = result.name.partition("/")[0], f"{result.duration_s:.3f}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=topic, name=result.name, time=seconds
        )
        if result.outcome != "passed":
            text = _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], result.message)
            text = f"known failure: {text}" if result.outcome == "known" else text
            tag = "failure" if result.outcome == "failed" else "skipped"
            ElementTree.SubElement(case, tag, message=text.partition("\n")[0]).text = text
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"
