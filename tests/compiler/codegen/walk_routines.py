"""Runs inside GDB. Stops all over each routine, and prints what it unwinds."""

import contextlib
import json

import gdb


def unwound(kept):
    """The callers, and the registers in `kept` as the nearest will find them."""
    frame = caller = gdb.newest_frame().older()
    names = []
    while frame and "m_run" not in names:
        names.append(frame.name())
        frame = frame.older()
    return [names, [caller.read_register(name).format_string(format="x") for name in kept]]


def places(routine):
    """All of the prologue and the epilogue, and some between."""
    block = gdb.block_for_pc(int(gdb.lookup_static_symbol(routine).value().address) & ~1)
    code = gdb.selected_inferior().architecture().disassemble(block.start, block.end - 1)
    addresses = [each["addr"] for each in code]
    return {*addresses[:16], *addresses[::25], *addresses[-18:]}


def walk(routines, kept):
    gdb.execute("set breakpoint always-inserted on")
    gdb.execute("tbreak *m_run")
    gdb.execute("continue")
    gdb.Breakpoint(f"*{gdb.newest_frame().older().pc()}", internal=True)
    for address in set().union(*map(places, routines)):
        gdb.Breakpoint(f"*{address}", temporary=True, internal=True)
    while True:
        gdb.execute("continue", to_string=True)
        frame = gdb.newest_frame()
        if frame.name() not in routines:
            break
        print("STOP", json.dumps([frame.name(), frame.pc(), *unwound(kept)]))
    with contextlib.suppress(gdb.error):  # QEMU may close the pipe before it answers
        gdb.execute("kill")
