"""The `kvferry` command. Each subcommand imports its heavy parts only when it runs."""

import sys
from typing import Annotated

import typer

import kvferry
from kvferry.cli.bench_command import bench
from kvferry.cli.demo_command import demo
from kvferry.cli.doctor_command import doctor
from kvferry.cli.import_command import import_lmcache
from kvferry.cli.serve_command import serve
from kvferry.cli.simulate_command import simulate
from kvferry.cli.steps_command import steps
from kvferry.cli.store_commands import clear, status
from kvferry.cli.top_command import top
from kvferry.cli.verify_command import verify
from kvferry.errors import KVFerryError, SettingsError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = (
    demo,
    serve,
    status,
    top,
    clear,
    import_lmcache,
    doctor,
    steps,
    simulate,
    bench,
    verify,
)
for command in _COMMANDS:
    # Otherwise the list of commands cuts each sentence short.
    summary = (command.__doc__ or "").partition(".")[0]
    app.command(command.__name__.replace("_", "-"), short_help=f"{summary}.")(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(kvferry.__version__)
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Move the KV cache of LLM prompts between engines, and keep it for reuse."""


def main() -> None:
    # typer would build the validators of every command's options, to run one.
    if named := [each for each in app.registered_commands if [each.name] == sys.argv[1:2]]:
        app.registered_commands = named
    try:
        app(prog_name="kvferry")
    except KVFerryError as error:
        print(f"kvferry: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
