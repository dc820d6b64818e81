"""`kuji serve` and `kuji keys`."""

import contextlib
import ipaddress
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kuji.cli.options import DbOption
from kuji.errors import KujiError
lazy from kuji.cli.terminal import escape_control_characters
lazy from kuji.experiments.api import open_database
lazy from kuji.service import amount_limits, keys, server
lazy from kuji.service.demo import traffic


def run_server(
    db: DbOption = None,
    host: Annotated[str, Option("--host", help="The address to listen on. 0.0.0.0 means all.")] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", min=0, max=65_535, help="The port to listen on. 0 takes a free one.")
    ] = 8000,
    worker_count: Annotated[
        int, Option("--workers", min=1, max=64, help="Processes that share the port.")
    ] = 1,
    origins: Annotated[
        list[str] | None,
        Option("--origin", help="A site whose pages may decide and reward, or * for all. Repeatable."),
    ] = None,
    max_amount_options: Annotated[
        list[str] | None,
        Option(
            "--max-amount",
            help="The most that the client key may report for a decision: AMOUNT, or NAME=AMOUNT for one "
            "experiment. Repeatable. The default is 10000, and inf means no limit.",
        ),
    ] = None,
    is_demo: Annotated[
        bool, Option("--demo", help="Use a temporary database, with simulated traffic and an example page.")
    ] = False,
) -> None:
    """Serve decisions and rewards over HTTP, and show a dashboard.

    The first start prints an admin key and a client key, unless KUJI_ADMIN_KEY and KUJI_CLIENT_KEY give
    them. It speaks plain HTTP, so other machines should reach it through a proxy with TLS.
    """
    if is_demo and db is not None:
        raise KujiError("--demo uses a temporary database, so it takes no --db")
    origins = list(map(server.read_origin, origins or []))
    max_amounts = amount_limits.parse_max_amounts(max_amount_options or [])
    host, port = server.resolve_listen_address(host, port)
    address = ipaddress.ip_address(host)
    url = f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"
    demo_keys = None
    with contextlib.ExitStack() as stack:
        if is_demo:
            db = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kuji-demo-")), "kuji.db"))
        with open_database(db, create=True) as database:
            new_keys = keys.generate_missing_keys(database)
            if new_keys and _is_stdout_journal():
                selection = "both" if len(new_keys) > 1 else next(iter(new_keys))
                print(f"New keys are not written to the journal. Run 'kuji keys --rotate {selection}'.")
            else:
                _print_new_keys(new_keys)
            if is_demo:
                traffic.create_experiment(database)
        if is_demo:
            demo_keys = {"client": new_keys.get("client") or os.environ["KUJI_CLIENT_KEY"].strip()}
            if (
                address.is_loopback and "admin" in new_keys
            ):  # a key from the environment may be in use elsewhere
                demo_keys["admin"] = new_keys["admin"]
            own_host = ("::1" if address.version == 6 else "127.0.0.1") if address.is_unspecified else host
            stack.enter_context(traffic.send_traffic(own_host, port, demo_keys["client"]))

        def print_address() -> None:
            if is_demo:
                print(f"Open {url}/demo to watch it learn. Ctrl-C stops the demo, and deletes its data.")
            print(f"Serving {escape_control_characters(database.label)} at {url}", flush=True)

        server.run_server(
            db,
            host,
            port,
            worker_count,
            origins,
            on_listening=print_address,
            max_amounts=max_amounts,
            demo_keys=demo_keys,
        )


def rotate_keys(
    selection: Annotated[str, Option("--rotate", help="The key to replace: admin, client or both.")],
    db: DbOption = None,
) -> None:
    """Replace the service's keys. Running servers switch within two seconds."""
    roles = [role for role in keys.ROLES if selection.lower() in (role, "both")]
    if not roles:
        raise KujiError(f"--rotate takes admin, client or both, not {selection!r}")
    with open_database(db) as database:
        _print_new_keys(keys.rotate_keys(database, roles))


def _is_stdout_journal() -> bool:
    """systemd sets `JOURNAL_STREAM` to the device and inode numbers of the stream that it records."""
    try:
        stream = os.fstat(sys.stdout.fileno())
    except AttributeError, OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def _print_new_keys(keys_by_role: Mapping[Any, str]) -> None:
    for role, key in keys_by_role.items():
        print(f"{role.capitalize()} key: {key}")
    if keys_by_role:
        print("Keys are shown only this once. 'kuji keys --rotate' makes new ones.", flush=True)
