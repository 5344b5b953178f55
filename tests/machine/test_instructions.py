"""What we say of instructions, against Capstone and the assembler, on real bundles."""

import re

import capstone
import pytest

import tensorkiln as tk
from tensorkiln.cpus import CPUS
from tensorkiln.machine.disassembly import disassembled
from tensorkiln.machine.encodings import thumb_size
from tensorkiln.machine.instructions import FLAGS, Kind, Use, parse
from tensorkiln.meter.rig import RIGS, Image
from tests.support import DIGITS, run
from tests.support.networks import NETWORKS

NUMBERED = {"sb": "r9", "sl": "r10", "fp": "r11", "ip": "r12"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = tmp_path_factory.mktemp("instructions") / "m.tflite"
    return NETWORKS["inverted_residuals"]().save(path), DIGITS.with_name("digits_float.tflite")


def code_of(bundle, folder):
    """The model's own lines, with the file that holds them."""
    core = CPUS[bundle.manifest["cpu"]]
    Image(folder, bundle, RIGS[core.name], 1)
    machine = ["-marmv8.1-m.main"] * core.has_helium
    listing = run("arm-none-eabi-objdump", "-d", *machine, folder / f"{bundle.name}.o").decode()
    digits = re.findall(r"^ *\w+:\t([0-9a-f ]+)\t\S", listing, re.M)
    pairs = zip(disassembled(listing), digits, strict=True)
    return [(line, text.split()) for line, text in pairs if not line.is_a(r"\.")]


@pytest.mark.parametrize("cpu", ["cortex-m0plus", "cortex-m7", "cortex-m55"])
def test_every_instruction_of_a_bundle_is_known(models, cpu, tmp_path):
    for model in models:
        lines = [line for line, _ in code_of(tk.compile(model, cpu), tmp_path)]
        assert {line.mnemonic for line in lines if line.instruction.kind is Kind.OTHER} == set()


def test_the_registers_are_those_that_capstone_finds(models, tmp_path):
    decoder = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
    decoder.detail, compared = True, 0
    for line, halves in code_of(tk.compile(models[0], "cortex-m4"), tmp_path):
        ours = line.instruction
        if ours.kind in (Kind.BRANCH, Kind.IT):
            continue
        (theirs,) = decoder.disasm(b"".join(bytes.fromhex(half)[::-1] for half in halves), 0)
        names = [theirs.reg_name(each) for group in theirs.regs_access() for each in group]
        expected = {NUMBERED.get(name, name) for name in names} - {"cpsr", "apsr"}
        found = {register for register, _ in ours.reads} | {*ours.writes}
        # Capstone leaves out a register that is shifted within an operand.
        assert expected <= found - {FLAGS} <= expected | {*ours.used_as(Use.SHIFTED)} or (
            ours.kind is Kind.SIMD and expected <= found
        ), line
        compared += 1
    assert compared > 2000


@pytest.mark.parametrize(
    ("text", "writes", "reads"),
    [
        ("adds r0, r1", "r0 flags", "r0 r1"),
        ("smlad r4, r2, r3, r5", "r4", "r2:factor r3:factor r5:accumulator"),
        ("add.w r0, r1, r2, lsl #2", "r0", "r1 r2:shifted"),
        ("sxtb16 r0, r1, ror #8", "r0", "r1"),
        ("strb r0, [r1, r2]", "", "r1:address r2:address r0:stored"),
        ("bls.n 1a <f+0x1a>", "", "flags"),
        ("vmov s0, s1, sl, fp", "s0 s1", "r10 r11"),
        ("vmov r0, r1, d2", "r0 r1", "s4 s5"),
        ("vldrw.u32 q1, [r0], #16", "s4 s5 s6 s7", "r0:address"),
    ],
)
def test_each_operand_has_its_use(text, writes, reads):
    this = parse(text, 4)
    uses = [f"{name}:{use.name.lower()}".removesuffix(":operand") for name, use in this.reads]
    assert (list(this.writes), uses) == (writes.split(), reads.split())


@pytest.mark.parametrize("cpu", ["cortex-m3", "cortex-m4", "cortex-m55"])
def test_sizes_are_the_assemblers(models, cpu, tmp_path):
    source = tk.compile(models[0], cpu).sources[0].read_text()
    lines = set(re.findall(r'^ +"([a-z][^"]*)\\n"', source, re.M))
    lines = sorted(
        line for line in lines if not re.match(r"b|it|le|mov..? r\d+, #|v\w+t\.|vps", line)
    )
    (tmp_path / "a.s").write_text("\n".join([".syntax unified", ".thumb", *lines, ""]))
    run("arm-none-eabi-gcc", *CPUS[cpu].flags.split(), "-c", "a.s", cwd=tmp_path)
    listed = disassembled(run("arm-none-eabi-objdump", "-d", tmp_path / "a.o").decode())
    sizes = {text: each.size for text, each in zip(lines, listed, strict=True)}
    assert {text for text in lines if thumb_size(text) != sizes[text]} == set()
