"""`kvferry serve`."""

import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli.output import JsonFlag, print_json
from kvferry.errors import SettingsError
from kvferry.native import malloc
from kvferry.settings import Settings, format_size, load_settings
from kvferry.store import admin
from kvferry.transfer.address import Address, parse_address
from kvferry.transfer.channel import allow_more_files, load_tls

if TYPE_CHECKING:
    from kvferry.store.server import StoreServer

_RESTARTED = "_KVFERRY_RESTARTED"
_TRIM_PAUSE_S = 5


def serve(
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="unix:///PATH or tcp://HOST:PORT; may repeat. Beyond loopback, set KVFERRY_TOKEN. "
            "Default: the socket where this user's clients look.",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Such as 8GiB. Default: a quarter of free memory, up to 4GiB."
        ),
    ] = None,
    disk: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Also keep entries in this folder, across restarts."),
    ] = None,
    disk_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most that --disk holds, such as 100GiB.")
    ] = None,
    object_store: Annotated[
        str | None,
        typer.Option(
            metavar="s3://BUCKET/PREFIX",
            help="Also keep entries there, for every store. The AWS_* variables give access.",
        ),
    ] = None,
    object_store_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Trim --object-store to this. Default: no limit."),
    ] = None,
    quota: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE", help="The most memory for a namespace; may repeat."),
    ] = None,
    ttl_s: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long an entry lives after its put.")
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Be a node of etcd://HOST:PORT/NAME or of dns://NAME:PORT."
        ),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(metavar="N", help="Copies of each entry in --cluster. Default: 1.")
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz."),
    ] = None,
    lm: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve LMCache's lm:// clients.")
    ] = None,
    lm_allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NETWORK",
            help="Who may use --lm, such as 10.0.0.0/8; may repeat. Default: loopback.",
        ),
    ] = None,
    resp: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Serve LMCache's Redis clients. Beyond loopback, set KVFERRY_RESP_PASSWORD.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Settings, which flags and variables override."),
    ] = None,
    socket_group: Annotated[
        str | None, typer.Option(metavar="GROUP", help="Also admit this group to Unix sockets.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a store until it is interrupted."""
    settings = load_settings(
        {"listen": listen or None, "memory": memory, "socket_group": socket_group}
        | {"disk": disk, "disk_size": disk_size, "quotas": quota or None, "ttl_s": ttl_s}
        | {"http": http, "lm": lm, "lm_allow": lm_allow or None, "resp": resp}
        | {"object_store": object_store, "object_store_size": object_store_size}
        | {"cluster": cluster, "replicas": replicas},
        config,
    )
    if settings.replicas > 1 and not settings.cluster:
        raise SettingsError("Replicas are kept on other nodes. Give --cluster too.")
    settings.require_whole_tiers()  # before the kernels load, which can take long
    addresses = [parse_address(address) for address in settings.listen]
    malloc.use_one_arena()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    from kvferry.fronts.opening import load_fronts, open_fronts

    allow_more_files()
    importlib.import_module("kvferry.store.server").load_tiers(settings)
    load_fronts(settings)
    if settings.token and settings.tls is not False:
        with contextlib.suppress(SettingsError):  # a listener that needs it reports this
            load_tls()
    if config is None or config.is_file():  # a pipe could not be read again
        _restart_after_compiling()
    _install_stop_handlers()
    with (
        contextlib.suppress(KeyboardInterrupt),
        _open_server(addresses, settings) as server,
        open_fronts(server) as fronts,
    ):
        arena, budget_bytes = server.memory.arena, server.memory.budget_bytes
        with contextlib.suppress(RuntimeError):  # with no thread, puts populate what they use
            threading.Thread(target=arena.populate, args=(arena.nbytes,), daemon=True).start()
        if as_json:
            print_json({"addresses": server.addresses, "budget_bytes": budget_bytes} | fronts)
        else:
            where = " and ".join(server.addresses)
            tiers = " and ".join(
                f"{format_size(tier['budget_bytes'])} of {name}"
                for name, tier in server.tiers.status().items()
            )
            print(f"Serving {tiers} at {where}", flush=True)
            for name, front in fronts.items():
                print(f"Serving {name} at {front}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                for _ in range(_TRIM_PAUSE_S):
                    time.sleep(1)  # a signal that lands on another thread is handled after this
                malloc.return_free_memory()
        server.drain()  # which a second signal cuts short


def _install_stop_handlers() -> None:
    """Raise KeyboardInterrupt on the first stop signal, and on a repeated SIGINT or SIGTERM.

    SIGHUP never cuts a shutdown short: a closing terminal sends it twice, and systemd can send it
    along with SIGTERM. SIGHUP and SIGINT stay ignored if they are, as under nohup.
    """
    received: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received.append(signal_number)
        request_count = len(received) - received.count(signal.SIGHUP)
        is_repeated = signal_number != signal.SIGHUP and request_count > 1
        if len(received) == 1 or is_repeated:
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle_signal)
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handle_signal)


def _open_server(
    addresses: list[Address], settings: Settings
) -> "contextlib.AbstractContextManager[StoreServer]":
    if settings.cluster:
        from kvferry.cluster.member import serve_as_node

        return serve_as_node(addresses, settings)
    from kvferry.store.server import StoreServer

    return StoreServer(addresses or [admin.default_address(create_folder=True)], settings)


def _restart_after_compiling() -> None:
    """The compiler never gives back its 100 MiB. A process that finds the cache needs none."""
    from kvferry.native.kernel_cache import newly_cached

    if newly_cached and _RESTARTED not in os.environ:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {_RESTARTED: "1"})
