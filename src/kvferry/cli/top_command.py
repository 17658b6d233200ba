"""`kvferry top`."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from kvferry.cli.output import JsonFlag, print_json
from kvferry.cli.store_commands import StoreArgument
from kvferry.cluster.choosing import watching
from kvferry.errors import PeerError, SettingsError
from kvferry.settings import load_settings


def top(
    address: StoreArgument = None,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="Between two looks, from 0.1 to 3600.")
    ] = 1.0,
    once: Annotated[
        bool, typer.Option("--once", help="Print one view and exit, as it does without a terminal.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Watch a store or a cluster: hit rate, reasons for misses, tiers, throughput and clients."""
    if not 0.1 <= interval <= 3600:
        raise SettingsError("Give an --interval from 0.1 to 3600 seconds.")
    with watching(load_settings({"store": address})) as look:
        _show(look, interval, once, as_json)


def _show(look: Callable[[], dict[str, Any]], interval: float, once: bool, as_json: bool) -> None:
    from rich.console import Console
    from rich.live import Live

    from kvferry.cli.top_view import view
    from kvferry.telemetry.activity import Watch

    watch = Watch()
    console = Console(markup=False, highlight=False, emoji=False)
    activity = watch.see(look())
    if once or as_json or not console.is_terminal or console.is_dumb_terminal:
        time.sleep(interval)
        activity = watch.see(look())
        if as_json:
            print_json(activity)
        else:
            console.print(view(activity))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to restore the terminal
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keyboard() as asks_to_quit,
        Live(view(activity), console=console, screen=True, auto_refresh=False) as live,
    ):
        live.refresh()
        while not asks_to_quit(interval):
            trouble = ""
            try:
                activity = watch.see(look())
            except PeerError as error:
                trouble = str(error)
            live.update(view(activity, trouble), refresh=True)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits for some seconds, and says whether q was pressed."""
    import termios
    import tty

    inputs = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

    def asks_to_quit(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0:
            for fd in select.select(inputs, [], [], left_s)[0]:
                if os.read(fd, 1) in (b"q", b"Q", b""):
                    return True
        return False

    with contextlib.ExitStack() as undo:
        for fd in inputs:
            undo.callback(termios.tcsetattr, fd, termios.TCSADRAIN, termios.tcgetattr(fd))
            tty.setcbreak(fd)
        yield asks_to_quit
