"""Helium. In C each opcode is a function, which has an intrinsic or else a loop over the lanes."""

import re
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.routines.code import Opcode
from tensorkiln.compiler.kernels.routines.instruction_sets import ACCESSES, declaration
from tensorkiln.compiler.kernels.routines.instruction_sets.thumb import Thumb2
from tensorkiln.compiler.kernels.weights.compact import WIDENERS

_HAS_INTRINSICS = "defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 2)"
_VECTORS = [f"q{number}" for number in range(8)]
_SHARED = (
    Helper(
        "vector",
        f"""\
#if {_HAS_INTRINSICS}
typedef union {{ int8x16_t s8; int16x8_t s16; int32x4_t s32; uint32x4_t u32; float32x4_t f32; }}
#else
typedef union {{ int8_t s8[16]; int16_t s16[8]; int32_t s32[4]; uint32_t u32[4]; float f32[4]; }}
#endif
    $self;""",
    ),
    Helper(
        "clamp",
        """\
$inline int32_t $self(int64_t x, int bits) {
    const int64_t most = ((int64_t)1 << (bits - 1)) - 1;
    return (int32_t)(x > most ? most : x < ~most ? ~most : x);
}""",
    ),
    Helper(
        "shift",
        """\
/* To the left by the low byte of `by`. If that is negative, to the right, perhaps rounding. */
$inline int64_t $self(int32_t x, int32_t by, int rounds) {
    const int bits = (int8_t)by;
    return bits >= 0 ? x * ((int64_t)1 << bits) : (x + ((int64_t)rounds << ~bits)) >> -bits;
}""",
    ),
    WIDENERS["float16"],
    *ACCESSES,
)
_C_TYPES = {"q": "$vector", "7": "$vector", "p": "uint16_t", "": "int32_t"}


class _Form(NamedTuple):
    """The C has the operands as d, a, b and c. `lane` is for each i below `lanes`."""

    name: str
    signature: str
    intrinsic: str
    lane: str
    lanes: int = 4
    assembly: str = ""  # by default its name's first word, and then all its operands


def _binary(name: str, intrinsic: str, value: str, signature: str = "=q q q") -> _Form:
    """`value` has D, A and B for the lanes, which have the type that the name ends with."""
    kind = name.split()[0].partition(".")[2].replace("i", "s")
    second = {"q": f"b.{kind}", "r": f"(int{kind[1:]}_t)b", "#": "-b"}[signature[-1]]
    second = second.replace("(int32_t)b", "$load_float((uint8_t *)&b)") if kind == "f32" else second
    operands = ", ".join([f"d.{kind}"] * (signature[0] == "+") + [f"a.{kind}", second])
    lanes = {"D": f"d.{kind}[i]", "A": f"a.{kind}[i]", "B": second + "[i]" * (signature[-1] == "q")}
    value = re.sub("[DAB]", lambda letter: lanes[letter[0]], value)
    cast = "" if kind == "f32" else f"(int{kind[1:]}_t)"
    call, lane = f"d.{kind} = {intrinsic}_{kind}({operands})", f"d.{kind}[i] = {cast}({value})"
    return _Form(name, signature, call, lane, 128 // int(kind[1:]))


def _transfers(name: str) -> Iterator[_Form]:
    """Also with a predicate: "if" has one of its own, and "within" that of the loop around it."""
    mnemonic, kind = name.split(".")
    size, bits, is_load = {"b": 8, "h": 16, "w": 32}[mnemonic[-1]], int(kind[1:]), "ld" in name
    stored, place = f"{'u' * (kind[0] == 'u')}int{size}_t", f"a + {size // 8} * i"
    read = f"({stored})a[i]" if size == 8 else f"$load_uint{size}({place})"
    write = f"a[i] = (uint8_t)d.{kind}[i]" if size == 8 else f"$store_uint32({place}, d.u32[i])"
    # In C, words move as bytes, which may be part of any type.
    moved, view = (f"{mnemonic[:-1]}b", "s8") if size == 32 else (mnemonic, kind)
    cast = f"({'const ' * is_load}{'int8_t' if size == 32 else stored} *)"
    for form in "", " if", " within":
        lanes, is_on = (", b", f"(b >> {bits // 8} * i & 1)") if form else ("", "")
        loaded = f"{is_on} ? {read} : 0" if form else read
        call = f"{moved}q{('_z' if is_load else '_p') * bool(form)}_{view}"
        call += f"({cast}a{f', d.{view}' * (not is_load)}{lanes})"
        opening = f"vpst\n{mnemonic}t" if form == " if" else mnemonic
        yield _Form(
            name + form,
            f"{'=' * is_load}q @{'r' if size == bits else 'l'}{' p' * bool(form)}",
            f"d.{view} = {call}" if is_load else call,
            f"d.{kind}[i] = {loaded}" if is_load else f"if {is_on} " * bool(form) + write,
            128 // bits,
            f"{opening}.{kind if is_load else bits} {{0}}, {{1}}",
        )


def _by_width(bits: int) -> Iterator[_Form]:
    own, half, lanes = f"s{bits}", f"s{bits // 2}", 128 // bits
    factors, product = f"a.{own}, b.{own}", f"d += (uint32_t)a.{own}[i] * (uint32_t)b.{own}[i]"
    first, further = f"vmladavq_{own}({factors})", f"vmladavaq_{own}((int32_t)d, {factors})"
    yield _Form(f"vmladav.{own}", "=e q q", f"d = (uint32_t){first}", product, lanes)
    yield _Form(f"vmladava.{own}", "+e q q", f"d = (uint32_t){further}", product, lanes)
    lane = f"d |= (uint16_t)((uint32_t)i < a ? {2 ** (bits // 8) - 1} << {bits // 8} * i : 0)"
    yield _Form(f"vctp.{bits}", "=p r", f"d = vctp{bits}q(a)", lane, lanes, f"vctp.{bits} {{1}}")
    if bits == 8:
        return
    yield _binary(f"vmax.{own}", "vmaxq", "A > B ? A : B")
    yield _binary(f"vmin.{own}", "vminq", "A < B ? A : B")
    yield _binary(f"vadd.i{bits} r", "vaddq_n", "(int64_t)A + B", "=q q r")
    yield _binary(f"vqadd.{own} r", "vqaddq_n", f"$clamp((int64_t)A + B, {bits})", "=q q r")
    value = f"(int{bits}_t)a"
    copies = f"d.{own} = vdupq_n_{own}({value})", f"d.{own}[i] = {value}"
    yield _Form(f"vdup.{bits}", "=q r", *copies, lanes)
    for odd, side in enumerate("bt"):
        call = f"d.{half} = vqmovn{side}q_{own}(d.{half}, a.{own})"
        lane = f"d.{half}[2 * i + {odd}] = (int{bits // 2}_t)$clamp(a.{own}[i], {bits // 2})"
        yield _Form(f"vqmovn{side}.{own}", "+q q", call, lane, lanes)


def _by_side(odd: int) -> Iterator[_Form]:
    side, lane, vector = "bt"[odd], f"s16[2 * i + {odd}]", "d.u32" if odd else "vdupq_n_u32(0)"
    call = f"d.s32 = vmull{side}q_int_s16(a.s16, b.s16)"
    yield _Form(f"vmull{side}.s16", "=q q q", call, f"d.s32[i] = a.{lane} * b.{lane}")
    yield _Form(
        f"vmov lanes {odd}",
        f"{'=+'[odd]}q r r",
        f"d.u32 = vsetq_lane_u32(a, vsetq_lane_u32(b, {vector}, {odd + 2}), {odd})",
        f"if (i >= {odd} && i % {odd + 1} == {odd}) d.u32[i] = i < 2 ? a : b",
        assembly=f"vmov {{0}}[{odd + 2}], {{0}}[{odd}], {{1}}, {{2}}",
    )


_DOUBLED_HIGH = "$clamp(((int64_t)A * B + (1 << 30)) >> 31, 32)"
_TRANSFERS = "vldrb.s8 vldrb.s16 vldrb.s32 vldrb.u32 vldrh.u32 vldrw.u32 vstrb.s16 vstrb.s32"
_FORMS = [
    *(form for name in [*_TRANSFERS.split(), "vstrw.u32"] for form in _transfers(name)),
    *(form for bits in (8, 16, 32) for form in _by_width(bits)),
    *(form for odd in (0, 1) for form in _by_side(odd)),
    _binary("vadd.i32", "vaddq", "(int64_t)A + B"),
    _binary("vsub.i32", "vsubq", "(int64_t)A - B"),
    _binary("vand.i32", "vandq", "A & B"),
    _binary("vqadd.s32", "vqaddq", "$clamp((int64_t)A + B, 32)"),
    _binary("vshl.s32", "vshlq", "$shift(A, B, 0)"),
    _binary("vrshl.s32", "vrshlq", "$shift(A, B, 1)"),
    _binary("vqshl.s32", "vqshlq", "$clamp($shift(A, B, 0), 32)"),
    _binary("vshr.s32", "vshlq_r", "A >> -(B)", "=q q #"),
    _binary("vmla.s32", "vmlaq_n", "D + (int64_t)A * B", "+q q r"),
    _binary("vqrdmulh.s32", "vqrdmulhq", _DOUBLED_HIGH),
    _binary("vqrdmulh.s32 r", "vqrdmulhq_n", _DOUBLED_HIGH, "=q q r"),
    _binary("vmul.f32", "vmulq_n", "A * B", "=q q r"),
    _binary("vfma.f32", "vfmaq_n", "D + A * B", "+q q r"),
    _Form("vmov.i32", "=q #", "d.s32 = vdupq_n_s32(a)", "d.s32[i] = a"),
    _Form("vshl.i32", "=q q #", "d.u32 = vshlq_r_u32(a.u32, b)", "d.u32[i] = a.u32[i] << b"),
    _Form("vcvt.f32.s32", "=q q", "d.f32 = vcvtq_f32_s32(a.s32)", "d.f32[i] = (float)a.s32[i]"),
    _Form(
        "vcvtb.f32.f16",
        "+7",
        "d.f32 = vcvtbq_f32_f16(vreinterpretq_f16_u32(d.u32))",
        "d.f32[i] = $from_float16((uint16_t)d.u32[i])",
        assembly=".inst.w 0xfe3fee0f",  # with q7, since binutils 2.40 encodes it wrongly
    ),
    _Form(
        "gather",
        "&q @r q",
        "d.u32 = vldrwq_gather_shifted_offset_u32((const uint32_t *)a, b.u32)",
        "d.u32[i] = $load_uint32(a + 4 * b.u32[i])",
        assembly="vldrw.u32 {0}, [{1}, {2}, uxtw #2]",
    ),
]


def _defined(form: _Form) -> tuple[Opcode, Helper]:
    roles, function = Opcode("", form.signature).roles, re.sub(r"\W", "_", form.name)
    is_new, has_result = roles[0][0] in ("=", "&"), bool(roles[0][0])
    pointer = f"{'const ' * has_result}uint8_t *"
    types = [pointer if role == "@" else _C_TYPES.get(kind, "uint32_t") for role, kind in roles]
    parameters = [declaration(*each) for each in zip(types, "dabc", strict=False)]
    lines = [
        f"$inline {types[0] if has_result else 'void'} $self({', '.join(parameters[is_new:])}) {{",
        *[f"    {parameters[0]}{' = 0' * (types[0] != '$vector')};"] * is_new,
        f"#if {_HAS_INTRINSICS}\n    {form.intrinsic};\n#else",
        f"    for (int i = 0; i < {form.lanes}; i++) {form.lane};\n#endif",
        "    return d;\n}" if has_result else "}",
    ]
    source = "\n".join(lines)
    places = [f"{'#' * (role == '#')}{{{index}}}" for index, (role, _) in enumerate(roles)]
    call = f"${function}({', '.join(places[is_new:]).replace('#', '')})"
    assembly = form.assembly or f"{form.name.split()[0]} {', '.join(places)}"
    needs = tuple(each for each in _SHARED if f"${each.name}" in source)
    opcode = Opcode(assembly, form.signature, f"{{0}} = {call}" if has_result else call)
    return opcode, Helper(function, source, needs)


_DEFINED = {form.name: _defined(form) for form in _FORMS}


class Helium(Thumb2):
    """VMLADAV sums into even registers only, and the core counts loops in lr."""

    condition = "defined(__ARM_FEATURE_MVE)"
    classes: ClassVar = {
        **Thumb2.classes,
        "e": frozenset(f"r{number}" for number in range(0, 13, 2)),
        "c": frozenset(["lr"]),
        "q": frozenset(_VECTORS),
        "7": frozenset(["q7"]),
        "p": frozenset(["p0"]),
    }
    order: ClassVar = [*Thumb2.order, *_VECTORS, "p0"]
    helpers: ClassVar = [*_SHARED, *(function for _, function in _DEFINED.values())]
    opcodes: ClassVar = {
        **Thumb2.opcodes,
        **{name: opcode for name, (opcode, _) in _DEFINED.items()},
        "start loop": Opcode("dls {0}, {1}", "=c r", is_last=True),
        "end loop": Opcode("le {0}, {1}", "+c #", is_last=True),
        "start vector loop": Opcode("dlstp.32 {0}, {1}", "=c r", is_last=True),
        "end vector loop": Opcode("letp {0}, {1}", "+c #", is_last=True),
        "lanes left": Opcode("", "=p r", _DEFINED["vctp.32"][0].c),  # such a loop knows them
    }


class FloatHelium(Helium):
    condition = _HAS_INTRINSICS


HELIUM, FLOAT_HELIUM = Helium(), FloatHelium()
