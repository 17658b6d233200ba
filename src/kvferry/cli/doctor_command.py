"""`kvferry doctor`."""

from typing import Annotated, Any

import msgspec
import typer

from kvferry.cli.output import JsonFlag, print_json, step
from kvferry.cluster.address import is_cluster
from kvferry.cluster.choosing import watching
from kvferry.errors import PeerError
from kvferry.settings import LINKS, format_size, load_settings
from kvferry.telemetry.notices import printable
from kvferry.transfer.address import Address, parse_address


def doctor(
    peer: Annotated[
        str | None,
        typer.Argument(help="A store, a cluster or an engine. Default: two processes here."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show which links work and how fast, and this host's limits. Exit with 0 if one works."""
    settings, addresses = load_settings({}), [] if peer is None else _addresses_of(peer)
    with step("Loading the kernels"):
        from kvferry.doctor.host import describe_host, installed_versions
        from kvferry.doctor.links import Trial, try_here, try_peer

    trials: dict[str | None, list[Trial]] = {}  # by peer
    for address in addresses:
        with step(f"Trying the links to {address}"):
            try:
                trials[str(address)] = list(try_peer(address, settings))
            except PeerError as error:
                if not is_cluster(peer or ""):
                    raise
                trials[str(address)] = [Trial("tcp", False, note=str(error))]
    for link in () if addresses else LINKS:
        with step(f"Trying {link}"):
            trials.setdefault(None, []).append(try_here(link, settings))
    host, versions = describe_host(), installed_versions()
    if as_json:
        links = [{"peer": at} | msgspec.to_builtins(each) for at in trials for each in trials[at]]
        print_json({"links": links, "host": msgspec.to_builtins(host), "versions": versions})
    else:
        for at, tried in trials.items():
            print()
            print(printable(f"Links to {at}") if at else "Links between two processes on this host")
            for trial in tried:
                rate = f"{trial.gb_per_s:.1f} GB/s" if trial.gb_per_s else ""
                verdict = "works" if trial.works else "no"
                print(printable(f"  {trial.link:<9} {verdict:<6} {rate:<10} {trial.note}").rstrip())
        print("\nThis host", *(f"  {name:<16} {value}" for name, value in _lines(host)), sep="\n")
        print("\nInstalled:", ", ".join(map(" ".join, versions.items())))
    raise typer.Exit(
        0 if all(any(each.works for each in tried) for tried in trials.values()) else 1
    )


def _addresses_of(peer: str) -> list[Address]:
    if not is_cluster(peer):
        return [parse_address(peer)]
    with watching(load_settings({"store": peer})) as look:
        return [parse_address(node["address"]) for node in look()["nodes"]]


def _lines(host: Any) -> list[tuple[str, str]]:
    pages = "with huge pages" if host.shared_huge_pages else "in small pages, which are slower"
    locked = "no limit" if host.max_locked_bytes is None else format_size(host.max_locked_bytes)
    if host.rdma_devices and host.max_locked_bytes is not None:
        locked += "; RDMA needs `ulimit -l unlimited`, or CAP_IPC_LOCK"
    sharing = f"{pages}; the size of /dev/shm does not matter"
    return [
        ("copy threads", str(host.copy_threads)),
        ("free memory", f"{format_size(host.free_bytes)}, by {host.free_limited_by}"),
        ("default store", format_size(host.default_store_bytes)),
        ("shared memory", sharing if host.can_share_memory else "none: this system has no memfd"),
        ("open files", f"{host.max_open_files:,}" if host.max_open_files else "no limit"),
        ("locked memory", locked),
        ("RDMA devices", ", ".join(host.rdma_devices) or "none"),
    ]
