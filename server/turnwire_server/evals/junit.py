"""A report as JUnit XML, which CI services display."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from turnwire_server.evals.report import Report

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(report: Report, name: str = "turnwire eval") -> bytes:
    """One test case a scenario. It fails if any of its trials did."""
    totals = {
        "name": name,
        "tests": str(len(report.scenarios)),
        "failures": str(sum(bool(scenario.failed_checks) for scenario in report.scenarios)),
        "errors": "0",
        "time": f"{report.duration_ms / 1000:.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals)
    for scenario in report.scenarios:
        seconds = sum(trial.latency_ms for trial in scenario.trials) / 1000
        case = SubElement(suite, "testcase", classname=name, name=scenario.id, time=f"{seconds:.3f}")
        if failed := scenario.failed_checks:
            count = f"{scenario.passes} of {len(scenario.trials)} trials passed"
            SubElement(case, "failure", message=failed[0]).text = "\n".join([count, *failed])
        SubElement(case, "system-out").text = "\n\n".join(trial.answer for trial in scenario.trials)
    indent(root)
    # XML cannot hold these characters even as references, so they are spelled out.
    text = _NOT_XML.sub(lambda found: found[0].encode("unicode_escape").decode(), tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()
