"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from quantdock.counts import parse_count


class Dtype(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


def tokens_option(meaning: str, least: int, thousand: int = 1024) -> Any:
    def parse(text: object) -> int:
        try:
            count = parse_count(str(text), thousand)
        except ValueError as error:
            raise typer.BadParameter(f"{text!r} {error}") from None
        if count < least:
            raise typer.BadParameter(f"{text!r} should be at least {least}")
        return count

    return typer.Option(help=meaning, metavar="TOKENS", parser=parse)


Model = Annotated[
    str,
    typer.Argument(
        help="A local folder, a GGUF file or a hub name.", metavar="MODEL", show_default=False
    ),
]
Output = Annotated[
    Path,
    typer.Option(
        "--output", "-o", help="The folder to write.", metavar="FOLDER", show_default=False
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a model in the output folder.")
]
Revision = Annotated[
    str | None, typer.Option(help="A hub model's branch, tag or commit.", metavar="NAME")
]
ZeroPoints = Annotated[
    str | None,
    typer.Option(
        help="Read GPTQ zero points as v1, v1-borrow or v2, whatever the config and tensors say.",
        metavar="NAME",
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N; the GPU if there is one.", metavar="NAME")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        help="The column that holds the text or chat, or PROMPT,ANSWER for a pair of columns. "
        "Give it once for all sources, or once for each.",
        metavar="NAME",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
]
RepoId = Annotated[
    str | None,
    typer.Option(metavar="OWNER/NAME", help="Where you will publish it, for the card's commands."),
]
RunDtype = Annotated[
    Dtype | None, typer.Option(help="float32 on a CPU, the model's own on a GPU, unless given.")
]
