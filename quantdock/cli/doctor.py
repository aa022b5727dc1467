"""``quantdock doctor``."""

import json

from quantdock.cli.parts.options import AsJson

EXAMPLES = ["doctor"]


def doctor(as_json: AsJson = False) -> None:
    """Print what a bug report needs: versions, hardware, kernels and features. It holds no path."""
    from quantdock.bench.doctor import examine

    report = examine()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for title, section in report.items():
        lines = [f"  {name + ':':<17} {value}" for name, value in section.items()]
        print(title, *lines or ["  none"], sep="\n")
