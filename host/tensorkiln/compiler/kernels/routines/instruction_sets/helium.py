"""Helium. In C, each opcode is a function: an intrinsic, or without Helium a loop over the lanes."""

from typing import ClassVar

from tensorkiln.compiler.kernels.compact import WIDENERS
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.routines.code import Opcode
from tensorkiln.compiler.kernels.routines.instruction_sets import ACCESSES
from tensorkiln.compiler.kernels.routines.instruction_sets.thumb import Thumb2

_HAS_INTRINSICS = "defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 2)"
_VECTORS = [f"q{number}" for number in range(8)]
_LANES = {"s8": "int8", "u8": "uint8", "s16": "int16", "s32": "int32", "u32": "uint32"}
_MEMBERS = [(f"{name}", lane, 128 // int(lane[1:])) for lane, name in _LANES.items()]
_VECTOR = Helper(
    "vector",
    f"""\
#if {_HAS_INTRINSICS}
#include <arm_mve.h>
typedef union {{ {"".join(f"{t}x{n}_t {lane}; " for t, lane, n in _MEMBERS)}float32x4_t f32; }} $self;
#else
typedef union {{ {"".join(f"{t}_t {lane}[{n}]; " for t, lane, n in _MEMBERS)}float f32[4]; }} $self;
#endif""",
)
_CLAMP = Helper(
    "clamp",
    """\
$inline int32_t $self(int64_t x, int bits) {
    const int64_t most = ((int64_t)1 << (bits - 1)) - 1;
    return (int32_t)(x > most ? most : x < ~most ? ~most : x);
}""",
)
_SHIFT = Helper(
    "shift",
    """\
/* To the left, by the low byte of `by`. If that is negative, to the right after adding `half`. */
$inline int64_t $self(int32_t x, int32_t by, int half) {
    const int bits = (int8_t)by;
    return bits >= 0 ? x * ((int64_t)1 << bits) : (x + ((int64_t)half << (-bits - 1))) >> -bits;
}""",
)
_SHARED = _VECTOR, _CLAMP, _SHIFT, WIDENERS["float16"], *ACCESSES
_PARAMETERS = {"q": "$vector", "7": "$vector", "p": "uint16_t", "#": "int32_t"}
_opcodes: dict[str, Opcode] = {}
_functions: list[Helper] = []


def _define(name: str, assembly: str, signature: str, intrinsic: str, lane: str, bits: int) -> None:
    """The C has the operands as d, a, b and c, and `lane` has its number as i."""
    roles = Opcode(assembly, signature).roles
    types = [
        "uint8_t *" if role == "@" else _PARAMETERS.get(kind or role, "uint32_t")
        for role, kind in roles
    ]
    is_new, returns = roles[0][0] in ("=", "&"), types[0] if roles[0][0] else "void"
    listed = ", ".join(f"{t} {n}" for t, n in list(zip(types, "dabc", strict=False))[is_new:])
    start = f"    {returns} d{' = 0' * (returns != '$vector')};\n" * is_new
    source = f"""\
$inline {returns} $self({listed}) {{
{start}#if {_HAS_INTRINSICS}
    {intrinsic};
#else
    for (int i = 0; i < {128 // bits}; i++) {lane};
#endif
{"    return d;" if roles[0][0] else "    return;"}
}}"""
    function = name.replace(".", "_").replace(" ", "_")
    _functions.append(Helper(function, source, tuple(h for h in _SHARED if f"${h.name}" in source)))
    call = f"${function}({', '.join(f'{{{i}}}' for i in range(is_new, len(roles)))})"
    _opcodes[name] = Opcode(assembly, signature, f"{{0}} = {call}" if roles[0][0] else call)


def _lanewise(name: str, intrinsic: str, value: str, second: str = "q", first: str = "=q") -> None:
    """`value` has A and B for the lanes of the operands, in the type that the name ends with."""
    mnemonic, lane = name.split()[0].split(".")
    member = lane.replace("i", "s")
    c_type, b = _LANES.get(member, "float"), f"b.{member}" if second == "q" else "b"
    if second == "r":
        b = f"({c_type}_t)b" if member != "f32" else "$load_float((const uint8_t *)&b)"
    operands = [f"d.{member}"] * (first == "+q") + [
        f"a.{member}",
        b.replace("b", "-b") if second == "#" else b,
    ]
    value = value.replace("A", f"a.{member}[i]").replace("B", f"{b}[i]" if second == "q" else b)
    _define(
        name,
        f"{mnemonic}.{lane} {{0}}, {{1}}, {'#' * (second == '#')}{{2}}",
        f"{first} q {second}",
        f"d.{member} = {intrinsic}_{member}({', '.join(operands)})",
        f"d.{member}[i] = ({c_type}{'_t' * (member != 'f32')})({value.replace('D', f'd.{member}[i]')})",
        int(lane[1:]),
    )


def _transfer(mnemonic: str, lane: str) -> None:
    """Also with a predicate: "if" has an explicit one, and "within" that of the loop around it."""
    size, bits, is_load = {"b": 8, "h": 16, "w": 32}[mnemonic[-1]], int(lane[1:]), "ld" in mnemonic
    stored = f"{'u' * (lane[0] == 'u')}int{size}_t"
    text = f"{mnemonic}{{t}}.{lane if is_load else bits} {{0}}, {{1}}"
    signature = f"{'=q' if is_load else 'q'} @{'r' if size == bits else 'l'}"
    pointer, cell = f"({stored} *)(void *)a", f"a + {size // 8} * i"
    read = {8: f"({stored})a[i]", 16: f"$load_uint16({cell})", 32: f"$load_uint32({cell})"}[size]
    write = f"a[i] = (uint8_t)d.{lane}[i]" if size == 8 else f"$store_uint32({cell}, d.u32[i])"
    for form, prefix, t in (("", "", ""), (" if", "vpst\n", "t"), (" within", "", "")):
        is_on, last = f"(b >> {bits // 8} * i & 1)" if form else "1", ", b" * bool(form)
        if is_load:
            intrinsic = f"d.{lane} = {mnemonic}q{'_z' * bool(form)}_{lane}({pointer}{last})"
            each = f"d.{lane}[i] = {is_on} ? {read} : 0"
        else:
            intrinsic = f"{mnemonic}q{'_p' * bool(form)}_{lane}({pointer}, d.{lane}{last})"
            each = f"if ({is_on}) {write}"
        name, assembly = f"{mnemonic}.{lane}{form}", prefix + text.replace("{t}", t)
        _define(name, assembly, signature + " p" * bool(form), intrinsic, each, bits)


for _bits in (16, 32):
    _lanewise(f"vmax.s{_bits}", "vmaxq", "A > B ? A : B")
    _lanewise(f"vmin.s{_bits}", "vminq", "A < B ? A : B")
    _lanewise(f"vadd.i{_bits} r", "vaddq_n", "(int64_t)A + B", "r")
    _lanewise(f"vqadd.s{_bits} r", "vqaddq_n", f"$clamp((int64_t)A + B, {_bits})", "r")
    _wide, _narrow = f"s{_bits}", f"s{_bits // 2}"
    _define(
        f"vdup.{_bits}",
        f"vdup.{_bits} {{0}}, {{1}}",
        "=q r",
        f"d.{_wide} = vdupq_n_{_wide}((int{_bits}_t)a)",
        f"d.{_wide}[i] = (int{_bits}_t)a",
        _bits,
    )
    for _odd, _half in enumerate("bt"):
        _intrinsic = f"d.{_narrow} = vqmovn{_half}q_{_wide}(d.{_narrow}, a.{_wide})"
        _lane = (
            f"d.{_narrow}[2 * i + {_odd}] = (int{_bits // 2}_t)$clamp(a.{_wide}[i], {_bits // 2})"
        )
        _name = f"vqmovn{_half}.{_wide}"
        _define(_name, f"{_name} {{0}}, {{1}}", "+q q", _intrinsic, _lane, _bits)
for _odd, _half in enumerate("bt"):
    _name, _lane = f"vmull{_half}.s16", f"s16[2 * i + {_odd}]"
    _intrinsic = f"d.s32 = vmull{_half}q_int_s16(a.s16, b.s16)"
    _define(
        _name,
        f"{_name} {{0}}, {{1}}, {{2}}",
        "=q q q",
        _intrinsic,
        f"d.s32[i] = a.{_lane} * b.{_lane}",
        32,
    )
    _pair = f"d.u32[{_odd}] = a, d.u32[{_odd + 2}] = b"
    _set = f"d.u32 = vsetq_lane_u32(a, vsetq_lane_u32(b, {'d.u32' if _odd else 'vdupq_n_u32(0)'}, {_odd + 2}), {_odd})"
    _assembly = f"vmov {{0}}[{_odd + 2}], {{0}}[{_odd}], {{1}}, {{2}}"
    _define(
        f"vmov lanes {_odd}",
        _assembly,
        f"{'=+'[_odd]}q r r",
        _set,
        _pair if _odd else "d.u32[i] = i ? b : a",
        32,
    )
for _bits in (8, 16, 32):
    _factors, _lane = (
        f"a.s{_bits}, b.s{_bits}",
        f"d += (uint32_t)a.s{_bits}[i] * (uint32_t)b.s{_bits}[i]",
    )
    for _a, _role, _sum in (("", "=e", ""), ("a", "+e", "(int32_t)d, ")):
        _name, _intrinsic = (
            f"vmladav{_a}.s{_bits}",
            f"d = (uint32_t)vmladav{_a}q_s{_bits}({_sum}{_factors})",
        )
        _define(_name, f"{_name} {{0}}, {{1}}, {{2}}", f"{_role} q q", _intrinsic, _lane, _bits)
    _lane = f"d |= (uint16_t)((uint32_t)i < a ? {2 ** (_bits // 8) - 1} << {_bits // 8} * i : 0)"
    _define(f"vctp.{_bits}", f"vctp.{_bits} {{1}}", "=p r", f"d = vctp{_bits}q(a)", _lane, _bits)
_lanewise("vadd.i32", "vaddq", "(int64_t)A + B")
_lanewise("vsub.i32", "vsubq", "(int64_t)A - B")
_lanewise("vand.i32", "vandq", "A & B")
_lanewise("vqadd.s32", "vqaddq", "$clamp((int64_t)A + B, 32)")
_lanewise("vshl.s32", "vshlq", "$shift(A, B, 0)")
_lanewise("vrshl.s32", "vrshlq", "$shift(A, B, 1)")
_lanewise("vqshl.s32", "vqshlq", "$clamp($shift(A, B, 0), 32)")
_lanewise("vshr.s32", "vshlq_r", "A >> B", "#")
_lanewise("vmla.s32", "vmlaq_n", "D + (int64_t)A * B", "r", "+q")
for _form, _suffix, _second in (("", "", "q"), (" r", "_n", "r")):
    _lanewise(
        f"vqrdmulh.s32{_form}",
        f"vqrdmulhq{_suffix}",
        "$clamp(((int64_t)A * B + (1 << 30)) >> 31, 32)",
        _second,
    )
_lanewise("vmul.f32", "vmulq_n", "A * B", "r")
_lanewise("vfma.f32", "vfmaq_n", "D + A * B", "r", "+q")
_define("vzero", "vmov.i32 {0}, #{1}", "=q #", "d.s32 = vdupq_n_s32(a)", "d.s32[i] = a", 32)
_define(
    "from int",
    "vcvt.f32.s32 {0}, {1}",
    "=q q",
    "d.f32 = vcvtq_f32_s32(a.s32)",
    "d.f32[i] = (float)a.s32[i]",
    32,
)
_define(
    "from bfloat16",
    "vshl.i32 {0}, {1}, #16",
    "=q q",
    "d.u32 = vshlq_n_u32(a.u32, 16)",
    "d.u32[i] = a.u32[i] << 16",
    32,
)
# This is `vcvtb.f32.f16 q7, q7`, which binutils 2.40 encodes wrongly.
_define(
    "from float16",
    ".inst.w 0xfe3fee0f",
    "+7",
    "d.f32 = vcvtbq_f32_f16(vreinterpretq_f16_u32(d.u32))",
    "d.f32[i] = $from_float16((uint16_t)d.u32[i])",
    32,
)
_define(
    "gather",
    "vldrw.u32 {0}, [{1}, {2}, uxtw #2]",
    "&q @r q",
    "d.u32 = vldrwq_gather_shifted_offset_u32((uint32_t *)(void *)a, b.u32)",
    "d.u32[i] = $load_uint32(a + 4 * b.u32[i])",
    32,
)
for _each in "vldrb.s8 vldrb.s16 vldrb.s32 vldrb.u32 vldrh.u32 vldrw.u32".split():
    _transfer(*_each.split("."))
for _each in "vstrb.s16 vstrb.s32 vstrw.u32".split():
    _transfer(*_each.split("."))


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
    helpers: ClassVar = [*_SHARED, *_functions]
    opcodes: ClassVar = {
        **Thumb2.opcodes,
        **_opcodes,
        "start loop": Opcode("dls {0}, {1}", "=c r", is_last=True),
        "end loop": Opcode("le {0}, {1}", "+c #", is_last=True),
        "start vector loop": Opcode("dlstp.32 {0}, {1}", "=c r", is_last=True),
        "end vector loop": Opcode("letp {0}, {1}", "+c #", is_last=True),
        "lanes left": Opcode("", "=p r", _opcodes["vctp.32"].c),  # which such a loop finds itself
    }


class FloatHelium(Helium):
    condition = _HAS_INTRINSICS


HELIUM, FLOAT_HELIUM = Helium(), FloatHelium()
