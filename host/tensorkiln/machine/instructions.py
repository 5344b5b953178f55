"""What an Arm instruction reads and writes, from its text as we or a disassembler print it."""

import functools
import re
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

FLAGS, PREDICATE = "flags", "p0"


class Kind(Enum):
    ARITHMETIC = auto()
    SHIFT = auto()
    BIT_FIELD = auto()  # also extends and reversals
    SIMD = auto()  # with the rest of the DSP extension, and saturation
    MULTIPLY = auto()
    DIVIDE = auto()
    LOAD = auto()
    STORE = auto()
    LOAD_MULTIPLE = auto()  # also LDRD and POP
    STORE_MULTIPLE = auto()
    BRANCH = auto()
    LOOP_END = auto()
    IT = auto()
    NOP = auto()
    FLOAT = auto()
    FLOAT_MOVE = auto()
    FLOAT_MULTIPLY_ADD = auto()
    FLOAT_DIVIDE = auto()
    VECTOR = auto()
    VECTOR_MULTIPLY = auto()  # also all vector arithmetic in float
    VECTOR_SUM = auto()  # into a scalar register
    VECTOR_LOAD = auto()
    VECTOR_STORE = auto()
    OTHER = auto()  # of the system, or of another architecture


class Use(IntEnum):
    """How a register is read. Pipelines need each at another stage."""

    OPERAND = 0
    FACTOR = 1
    ACCUMULATOR = 2
    ADDRESS = 3
    SHIFTED = 4
    STORED = 5


@dataclass(frozen=True, eq=False)
class Instruction:
    """Those that differ only in their constants are one object. See `parse`."""

    name: str  # with no condition, no S and no type
    kind: Kind
    size: int  # in bytes
    reads: tuple[tuple[str, Use], ...] = ()
    writes: tuple[str, ...] = ()
    moved_base: str | None = None  # to which it writes its address back
    uses_shifter: bool = False  # for an operand
    uses_fpu: bool = False
    words: int = 0  # that a load or a store moves
    lanes: int = 0  # of a gather or a scatter

    def used_as(self, use: Use) -> list[str]:
        return [register for register, how in self.reads if how is use]


_CONDITION = "(?P<condition>eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?"
_S = "(?P<s>s)?"
# By name: the kind, and a letter for each operand. `w` is written, `u` is read and written, and `A`
# is an accumulator that is written too. The rest are read: see _USES.
_SCALAR = [
    ("cmp|cmn|tst|teq", "", Kind.ARITHMETIC, "rr"),
    ("movt", "", Kind.ARITHMETIC, "u"),
    ("movw?|mvn|neg|adr|mrs", _S, Kind.ARITHMETIC, "wr"),
    ("addw?|subw?|adc|sbc|rsb|and|orr|orn|eor|bic", _S, Kind.ARITHMETIC, "wrr"),
    ("cs(?:el|inc|inv|neg|etm?)|cinc|cinv|cneg", "", Kind.ARITHMETIC, "wrr"),
    ("lsl|lsr|asr|ror", _S, Kind.SHIFT, "wrr"),
    ("rrx|uqshl|sqshl|urshr|srshr|uqrshl|sqrshr", _S, Kind.SHIFT, "wr"),
    ("lsll|lsrl|asrl|[su]qshll|[su]rshrl|uqrshll|sqrshrl", "", Kind.SHIFT, "uur"),
    ("[su]xt(?:b16|b|h)|clz", "", Kind.BIT_FIELD, "wr"),
    ("[su]sat(?:16)?", "", Kind.SIMD, "wr"),
    ("[su]bfx|rev(?:16|sh)?|rbit", "", Kind.BIT_FIELD, "ws"),
    ("bf[ic]", "", Kind.BIT_FIELD, "us"),
    ("[su]xta(?:b16|b|h)", "", Kind.SIMD, "was"),
    ("pkh(?:bt|tb)", "", Kind.SIMD, "wrs"),
    ("(?:[sq]|u|uq|[su]h)(?:add|sub)(?:8|16)|(?:[sq]|u|uq|[su]h)(?:asx|sax)", "", Kind.SIMD, "wrr"),
    ("qd?(?:add|sub)|sel|usada?8", "", Kind.SIMD, "wrra"),
    ("[su]mull", "", Kind.MULTIPLY, "wwff"),
    ("[su]mlal|umaal|smlal[bt][bt]|sml[as]ldx?", "", Kind.MULTIPLY, "AAff"),
    ("mul", _S, Kind.MULTIPLY, "wff"),
    ("ml[as]|sm(?:ul|la)[btw][bt]|sm[ul][as]dx?|smm(?:ul|la|ls)r?", "", Kind.MULTIPLY, "wffa"),
    ("[su]div", "", Kind.DIVIDE, "wrr"),
    ("ldrd", "", Kind.LOAD_MULTIPLE, "ww"),
    ("strd", "", Kind.STORE_MULTIPLE, "dd"),
    ("ldr(?:ex)?(?:s?[bh])?|vldr|pld|tb[bh]", "", Kind.LOAD, "w"),
    ("str(?:ex)?[bh]?|vstr", "", Kind.STORE, "dd"),
    ("v?ldm(?:ia|db|fd)?|v?pop", "", Kind.LOAD_MULTIPLE, "w"),
    ("v?stm(?:ia|db|ea)?|v?push", "", Kind.STORE_MULTIPLE, "d"),
    ("b|bl|bx|blx|cbn?z", "", Kind.BRANCH, "r"),
    ("le(?:tp)?", "", Kind.LOOP_END, "u"),
    ("[dw]ls(?:tp)?", "", Kind.ARITHMETIC, "wr"),
    ("it[te]{0,3}", "", Kind.IT, ""),
    ("nop", "", Kind.NOP, ""),
    ("vcmpe?", "", Kind.FLOAT, "rr"),
    ("vadd|vsub|vn?mul|vcvt[abmnprt]?|vrint[amnprxz]|vm(?:ax|in)nm", "", Kind.FLOAT, "wrr"),
    ("vmov|vabs|vneg|vsel|vmrs|vins|vmovx", "", Kind.FLOAT_MOVE, "wrr"),
    ("vn?ml[as]|vfn?m[as]", "", Kind.FLOAT_MULTIPLY_ADD, "Aff"),
    ("vdiv|vsqrt", "", Kind.FLOAT_DIVIDE, "wrr"),
    ("vctp", "[te]?", Kind.VECTOR, "r"),
    ("vpst[te]*|lctp", "", Kind.ARITHMETIC, ""),
]
_VECTOR = [
    ("vldr[bhwd]|vld[24][0-3]", Kind.VECTOR_LOAD, "w"),
    ("vstr[bhwd]|vst[24][0-3]", Kind.VECTOR_STORE, "d"),
    ("vr?ml[as]ldavh?ax?|vr?mlalvh?a|vaddlva", Kind.VECTOR_SUM, "AAff"),
    ("vr?ml[as]ldavh?x?|vr?mlalvh?|vaddlv", Kind.VECTOR_SUM, "wwff"),
    ("vml[as]davax?|vmlava|vaddva|vabav|vm(?:ax|in)(?:nm)?a?v", Kind.VECTOR_SUM, "Aff"),
    ("vml[as]davx?|vmlav|vaddv", Kind.VECTOR_SUM, "wff"),
    ("vmlas?|vfm[as]s?|vcmla|vqr?dmlas?h|vqr?dml[as]dhx?", Kind.VECTOR_MULTIPLY, "Aff"),
    ("vmul|vr?mulh|vmull[bt]|vcmul|vqr?dmulh|vqdmull[bt]", Kind.VECTOR_MULTIPLY, "wff"),
    ("vcmp|vpt[te]*", Kind.VECTOR, "rr"),
    ("vq?movu?n[bt]|vq?r?shru?n[bt]|vs[lr]i|vm(?:ax|in)(?:nm)?a", Kind.VECTOR, "ur"),
    ("v[a-z0-9]+?", Kind.VECTOR, "wrr"),
]
_SCALAR_FORMS = [
    (re.compile(f"(?P<name>{names}){suffix}{_CONDITION}"), kind, roles)
    for names, suffix, kind, roles in _SCALAR
]
_VECTOR_FORMS = [
    (re.compile(f"(?P<name>{names})[te]?"), kind, roles) for names, kind, roles in _VECTOR
]
_USES = {
    "r": Use.OPERAND,
    "u": Use.OPERAND,
    "f": Use.FACTOR,
    "a": Use.ACCUMULATOR,
    "A": Use.ACCUMULATOR,
    "s": Use.SHIFTED,
    "d": Use.STORED,
}
_ALIASES = {"sb": "r9", "sl": "r10", "fp": "r11", "ip": "r12", "r13": "sp", "r14": "lr"}
_REGISTER = r"(?:[rsdq]\d+|sp|lr|pc|sb|sl|fp|ip)"
_LOADS = Kind.LOAD, Kind.LOAD_MULTIPLE, Kind.VECTOR_LOAD
_STORES = Kind.STORE, Kind.STORE_MULTIPLE, Kind.VECTOR_STORE
_distinct = functools.cache(Instruction)


@functools.lru_cache(2**16)
def parse(text: str, size: int) -> Instruction:
    mnemonic, operands = [*text.split(None, 1), ""][:2]
    mnemonic, _, types = mnemonic.partition(".")
    is_vector = bool(re.search(r"\bq\d\b(?!\[)", operands))
    if not (form := _form(mnemonic, is_vector)):
        return _distinct(mnemonic, Kind.OTHER, size)
    found, kind, roles = form
    name, suffixes = found["name"], found.groupdict()
    if kind in _LOADS + _STORES:
        return _transfer(name, kind, size, types, operands, bool(suffixes.get("condition")))
    if kind is Kind.VECTOR and re.search(r"\bf(16|32)\b", types) and name not in ("vabs", "vneg"):
        kind = Kind.VECTOR_MULTIPLY
    if kind is Kind.BRANCH and name in ("b", "bl"):
        operands = ""  # an address in hex can look like a register
    if name == "vmov" and re.search(r"[dq]\d+\[", operands):  # of lanes
        kind = Kind.VECTOR
    is_shifted = kind is Kind.ARITHMETIC and bool(re.search(r", (ls[lr]|asr|ror|rrx)\b", operands))
    reads, writes = _by_role(name, roles, operands, is_shifted)
    uses_shifter = is_shifted or "s" in roles or _has_shifted_constant(name, text)
    if name in ("vctp", "vcmp") and kind is Kind.VECTOR:
        writes.append(PREDICATE)
    if name.startswith("vpst"):
        reads.append((PREDICATE, Use.OPERAND))
    if suffixes.get("condition") or re.match("adc|sbc|rrx|sel|cs|cin|cneg", name):
        reads.append((FLAGS, Use.OPERAND))
    if suffixes.get("s") or re.match("cm[pn]|tst|teq|vcmp|vmrs", name):
        writes.append(FLAGS)
    if name == "vmrs":
        reads.append((FLAGS, Use.OPERAND))
    if name in ("bl", "blx"):
        writes.append("lr")
    return _distinct(name, kind, size, (*reads,), (*writes,), None, uses_shifter, name[0] == "v")


@functools.cache
def _form(mnemonic: str, is_vector: bool) -> tuple[re.Match[str], Kind, str] | None:
    for pattern, kind, roles in _VECTOR_FORMS if is_vector else _SCALAR_FORMS:
        if found := pattern.fullmatch(mnemonic):
            return found, kind, roles
    return None


def _by_role(
    name: str, roles: str, operands: str, shifts_last: bool
) -> tuple[list[tuple[str, Use]], list[str]]:
    texts = [text.strip() for text in operands.partition("<")[0].split(",")]
    given = [text for text in texts if re.fullmatch(rf"{_REGISTER}(\[\d+\])?", text)]
    if name == "vmov":
        roles = _move_roles(given)
    elif len(texts) == 2 and roles in ("wrr", "wff") and (name[0] != "v" or "shl" in name):
        given.insert(0, given[0])  # as in `add r0, r1`
    reads, writes = list[tuple[str, Use]](), list[str]()
    if shifts_last:
        roles = roles[: len(given) - 1] + "s"
    for text, role in zip(given, roles, strict=False):
        if role in "wuA":
            writes += _words_of(text)
        if role != "w":
            reads += [(word, _USES[role]) for word in _words_of(text)]
    return reads, writes


def _move_roles(operands: list[str]) -> str:
    """A VMOV's targets are its leading operands on one side, the core's or the FPU's."""
    sides = [bool(re.match(r"[sdq]\d", text)) for text in operands]
    targets = sides.index(not sides[0]) if len(set(sides)) > 1 else 1
    return "w" * targets + "rr"


def _transfer(
    name: str, kind: Kind, size: int, types: str, operands: str, is_conditional: bool
) -> Instruction:
    if "[" in operands:
        listed, _, addressing = operands.partition("[")
        moves = bool(re.search(r"\]!|\], ", addressing))
    else:
        addressing, _, listed = operands.partition("{")
        addressing = addressing or "sp!"
        moves = "!" in addressing
    data = [word for text in _registers(listed) for word in _words_of(text)]
    if name in ("ldrd", "strd") and len(data) == 1:
        data.append(f"r{int(data[0][1:]) + 1}")
    address = _registers(addressing)
    reads = [(word, Use.ADDRESS) for text in address for word in _words_of(text)]
    reads += [(word, Use.STORED) for word in data if kind in _STORES]
    reads += [(FLAGS, Use.OPERAND)] * is_conditional
    is_gather = any(text[0] == "q" for text in address)
    lanes = 128 // int(re.sub(r"\D", "", types) or 32) if is_gather else 0
    if len(data) > 1 and kind in (Kind.LOAD, Kind.STORE):  # of a double
        kind = Kind.LOAD_MULTIPLE if kind is Kind.LOAD else Kind.STORE_MULTIPLE
    writes, base = (*data,) if kind in _LOADS else (), address[0] if moves else None
    return _distinct(
        name, kind, size, (*reads,), writes, base, False, name[0] == "v", len(data), lanes
    )


def _registers(text: str) -> list[str]:
    """Those that are named, and those within a range such as r4-r7."""
    names = []
    for first, last in re.findall(rf"\b({_REGISTER})\b(?:-[rsdq](\d+))?", text):
        numbers = range(int(first[1:]), int(last) + 1) if last else ()
        names += [f"{first[0]}{number}" for number in numbers] or [_ALIASES.get(first, first)]
    return names


def _words_of(register: str) -> list[str]:
    """The FPU's and Helium's registers overlap, so each goes by the singles that it covers."""
    if not (found := re.fullmatch(r"([dq])(\d+)(?:\[(\d+)\])?", register)):
        return [_ALIASES.get(register, register)]
    count = 2 if found[1] == "d" else 4
    words = [f"s{int(found[2]) * count + index}" for index in range(count)]
    return [words[int(found[3]) % count]] if found[3] else words


def _has_shifted_constant(name: str, text: str) -> bool:
    """Thumb-2 rotates a byte to make a constant, unless that is small or a byte repeated."""
    found = re.search(r"#(-?\w+)$", text)
    if not (found and re.fullmatch("add|sub|adc|sbc|rsb|and|or[rn]|eor|bic|cm[pn]|tst|teq", name)):
        return False
    value = int(found[1], 0) & 0xFFFFFFFF
    patterns = (value & 0xFF) * 0x01010101, (value & 0xFF) * 0x10001, (value & 0xFF00) * 0x10001
    return value > 0xFF and value not in patterns and "sp" not in text
