"""`kvferry demo`."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from kvferry.cli.output import JsonFlag, print_json, print_table, step
from kvferry.demo.models import require_transformers

if TYPE_CHECKING:
    from kvferry.demo.run import Run

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A model on the Hugging Face Hub, or a folder.")
    ] = DEFAULT_MODEL,
    as_json: JsonFlag = False,
) -> None:
    """Answer questions on a long document: cold, by hand-off, and from a store."""
    require_transformers()
    with step("Compiling the copy kernels, unless they are cached"):
        from kvferry.demo.run import run_demo

    report = run_demo(model, step)
    if as_json:
        print_json(msgspec.to_builtins(report))
        return
    print()
    headings = "Run", "First token", "Tokens reused", "Link", "GB/s", "Logit difference"
    print_table(headings, (_cells(index // 2 + 1, run) for index, run in enumerate(report.runs)))
    print(f"\nThe hand-off is timed from its ticket. The prefill took {report.prefill_s:.2f} s.")
    reusing = [run for run in report.runs if run.link]
    for run in reusing:
        if run.link_reason:
            print(
                f"The {run.name} used {run.link}, the fastest link available ({run.link_reason})."
            )
    for run in reusing:
        verdict = "the same as cold" if run.same_answer else "NOT the same as cold"
        print(f"\n{run.question}\n  {run.answer!r} ({verdict})")


def _cells(question: int, run: "Run") -> tuple[str, ...]:
    return (
        f"Question {question}, {run.name}",
        f"{run.first_token_s:.3f} s",
        f"{run.reused_tokens:,} of {run.prompt_tokens:,}",
        run.link or "",
        "" if run.gb_per_s is None else f"{run.gb_per_s:.1f}",
        "" if run.logit_difference is None else f"{run.logit_difference:.1e}",
    )
