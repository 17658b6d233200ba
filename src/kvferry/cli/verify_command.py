"""`kvferry verify`."""

import enum
from typing import Annotated

import msgspec
import typer

from kvferry.cli.output import JsonFlag, print_json, print_table, step


class Dtype(enum.StrEnum):
    FLOAT32, BFLOAT16, FLOAT16 = "float32", "bfloat16", "float16"


def verify(
    model: Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")],
    dtype: Annotated[
        Dtype,
        typer.Option(case_sensitive=False, help="The narrower ones round more, so prove less."),
    ] = Dtype.FLOAT32,
    length: Annotated[
        list[int] | None,
        typer.Option(
            metavar="TOKENS",
            help="A prefix to try. Repeat it for more. By default, the block and window edges.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to run it, such as cuda or cuda:1.")] = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Check that a restored cache gives a model's own logits. Exit with 0 if it does."""
    with step(f"Loading {model}"):
        from kvferry.demo.models import load_model

        loaded = load_model(model, dtype.value, device)
        from kvferry.engines.transformers.verify import verify as run

    report = run(loaded, length or [], step)
    if as_json:
        print_json(msgspec.to_builtins(report))
    else:
        print()
        print_table(
            ("Tokens shared", "Of a text of", "Restored", "Replayed", "Logit difference"),
            (
                (
                    *(f"{count:,}" for count in msgspec.structs.astuple(check)[:4]),
                    f"{check.logit_difference:.1e}",
                )
                for check in report.checks
            ),
        )
        print(f"\nThe control, a zeroed cache, differs by {report.control_difference:.1e}.")
        print(f"The store holds {report.bytes_per_token:,.0f} bytes a token of the longest text.")
        print(f"{'PASSED' if report.passed else 'FAILED'}: {report.verdict}.")
    raise typer.Exit(0 if report.passed else 1)
