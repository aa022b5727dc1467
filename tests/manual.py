"""Tables in the manual that tests write. Each stands between two comments that name it."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _place(name):
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=\n<!-- end -->)", re.DOTALL)


def read(page, name):
    return _place(name).search((DOCS / page).read_text())[0]


def write(page, name, text):
    (DOCS / page).write_text(_place(name).sub(lambda _: text, (DOCS / page).read_text()))
