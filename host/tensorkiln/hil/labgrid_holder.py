"""A program that acquires a labgrid place, prints how to reach it, and holds it until its
standard input closes."""

import asyncio
import contextlib
import json
import signal
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

from labgrid.remote.client import start_session
from labgrid.remote.common import Reservation
from labgrid.remote.generated import labgrid_coordinator_pb2 as messages
from labgrid.resource import NetworkSerialPort
from labgrid.util.proxy import proxymanager

from tensorkiln.errors import RigError, summary

_POLL_SECONDS, _EXPORT_SECONDS = 0.1, 10.0


async def _hold(session: Any, board: str, wait: float, broken: dict[str, str]) -> None:
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task

    def stop() -> None:
        loop.remove_reader(sys.stdin)
        if not task.cancelling():
            task.cancel()

    loop.add_reader(sys.stdin, stop)
    loop.add_signal_handler(signal.SIGTERM, stop)
    tags = _tags_to_ask_for(session, board, broken)
    async with _reserved(session, tags, wait) as name, _acquired(session, name):
        _answer(await _describe(session, name))
        await asyncio.Future()


def _tags_to_ask_for(session: Any, board: str, broken: dict[str, str]) -> dict[str, str]:
    names = [name for name, place in session.places.items() if place.tags.get("board") == board]
    if not names:
        raise RigError(f"no place has the tag board={board}")
    sound = [name for name in names if name not in broken]
    if not sound:
        raise RigError(f"not tried, since in an earlier test {broken[names[-1]]}")
    # A filter cannot exclude a place, only name one.
    return {"board": board} if sound == names else {"board": board, "name": sound[0]}


@contextlib.asynccontextmanager
async def _reserved(session: Any, tags: dict[str, str], wait: float) -> AsyncIterator[str]:
    filters = {"main": messages.Reservation.Filter(filter=tags)}
    created = await session.stub.CreateReservation(
        messages.CreateReservationRequest(filters=filters)
    )
    reservation, deadline = Reservation.from_pb2(created.reservation), time.monotonic() + wait
    token = reservation.token
    try:
        while not reservation.allocations:
            if time.monotonic() > deadline:
                raise RigError(f"no {tags['board']} came free within {wait:g} s (--kiln-wait)")
            await asyncio.sleep(_POLL_SECONDS)
            polled = await session.stub.PollReservation(
                messages.PollReservationRequest(token=token)
            )
            reservation = Reservation.from_pb2(polled.reservation)
        yield reservation.allocations["main"][0]
    finally:
        await session.stub.CancelReservation(messages.CancelReservationRequest(token=token))


@contextlib.asynccontextmanager
async def _acquired(session: Any, name: str) -> AsyncIterator[None]:
    user = f"{session.gethostname()}/{session.getuser()}"
    try:
        await session.stub.AcquirePlace(messages.AcquirePlaceRequest(placename=name))
        yield
    finally:
        await session.stub.ReleasePlace(messages.ReleasePlaceRequest(placename=name, fromuser=user))


async def _describe(session: Any, name: str) -> dict[str, Any]:
    """An exporter starts serving a port only once its place is acquired."""
    deadline = time.monotonic() + _EXPORT_SECONDS
    while True:
        await session.sync_with_coordinator()
        entries = session.get_target_resources(session.places[name])
        found = {key: entry.params for key, entry in entries.items() if entry.avail}
        gdb = next((params for (label, _), params in found.items() if label == "gdb"), None)
        serial = [
            params
            for (label, kind), params in found.items()
            if kind == "NetworkSerialPort" and label != "gdb" and params.get("port")
        ]
        if serial and gdb:
            return {"name": name, "port": serial_url(serial[0]), "gdb": _address(gdb)}
        if time.monotonic() > deadline:
            lacking = "GDB server (a resource named gdb)" if serial else "serial port"
            raise RigError(f"the place {name} exports no {lacking}")
        await asyncio.sleep(_POLL_SECONDS)


def serial_url(params: dict[str, Any]) -> str:
    if params.get("protocol") == "raw":
        return f"socket://{_address(params)}"
    # As labgrid's own driver does: ser2net does not acknowledge every change of a control line.
    return f"rfc2217://{_address(params)}?ign_set_control"


def _address(params: dict[str, Any]) -> str:
    """Through an SSH tunnel where labgrid's settings ask for one."""
    resource = NetworkSerialPort(
        None, None, params.get("host") or params["address"], params["port"]
    )
    resource.extra = params.get("extra", {})
    return "{}:{}".format(*proxymanager.get_host_and_port(resource))


def _answer(fields: dict[str, Any]) -> None:
    print(json.dumps(fields), flush=True)


def _main(coordinator: str, **request: Any) -> None:
    try:
        session = start_session(coordinator)
        with contextlib.suppress(asyncio.CancelledError):
            try:
                session.loop.run_until_complete(_hold(session, **request))
            finally:
                session.loop.run_until_complete(session.stop())
                session.loop.run_until_complete(session.close())
    except Exception as error:  # labgrid's, gRPC's or ours: all mean that there is no board
        _answer({"error": summary(error)})


if __name__ == "__main__":
    _main(**json.loads(sys.argv[1]))
