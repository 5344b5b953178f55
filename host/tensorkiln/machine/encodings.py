"""How many bytes the assembler makes of an instruction."""

import functools
import re

_LOW = r"r[0-7]"
_BYTE = r"#(\d\d?|1\d\d|2[0-4]\d|25[0-5])"
_NARROW = re.compile(
    "|".join(
        [
            rf"(movs|cmp|adds|subs) {_LOW}, {_BYTE}",
            rf"(adds|subs) (?P<same>{_LOW}), (?P=same), {_BYTE}",
            rf"(adds|subs) {_LOW}, {_LOW}, ({_LOW}|#[0-7])",
            r"(mov|add|cmp) \w+, \w+",
            r"add (?P<sum>\w+), ((?P=sum), \w+|\w+, (?P=sum))",
            rf"(movs|adds|subs|ands|orrs|eors|lsls|lsrs|asrs) {_LOW}, {_LOW}",
            rf"(lsls|lsrs|asrs) (?P<shifted>{_LOW}), ((?P=shifted), {_LOW}|({_LOW}, )?#\d+)",
            rf"muls {_LOW}(, {_LOW})+",
            rf"add {_LOW}, sp, #\d+",
            rf"mov[a-z][a-z] {_LOW}, {_BYTE}",
            rf"(ldm|stm) {_LOW}!, {{{_LOW}(, {_LOW})*}}",
            rf"(push|pop) {{({_LOW}|lr|pc|[-, ])*}}",
            r"(add|sub) sp, #\d+",
            r"it[te]* \w+|b([a-z][a-z])? \w+|nop",
        ]
    )
)
_TRANSFER = re.compile(rf"(?:ldr|str)([bh]?) {_LOW}, \[({_LOW}|sp)(?:, #(\d+))?\]")


@functools.lru_cache(2**16)
def thumb_size(text: str) -> int:
    """Most 16-bit forms take only the first eight registers, and small constants."""
    if text.endswith(":") or text.startswith((".cfi", ".syntax")):
        return 0
    if found := _TRANSFER.fullmatch(text):
        unit = {"": 4, "h": 2, "b": 1}[found[1]]
        steps, rest = divmod(int(found[3] or 0), unit)
        reach = 32 if found[2] != "sp" else 256 if unit == 4 else 0
        return 2 if steps < reach and not rest else 4
    return 2 if _NARROW.fullmatch(text) else 4


def widened(text: str) -> str | None:
    """The same 16-bit instruction in 32 bits, if it has such a form."""
    mnemonic, _, operands = text.partition(" ")
    if re.fullmatch("ldr[bh]?|str[bh]?|movs?|adds?|subs?|cmp|lsls|lsrs|asrs", mnemonic):
        return f"{mnemonic}.w {operands}"
    return None
