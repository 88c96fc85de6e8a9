"""The translator's last stage writes valid SPIR-V that computes what LLVM's instructions mean."""

import operator
import re
import subprocess
from itertools import product

import numpy as np
import pytest

from bonsai_mlx import BackendError
from bonsai_mlx.backends.vulkan.translator import translate
from bonsai_mlx.backends.vulkan.translator.control_flow import If, Loop
from bonsai_mlx.backends.vulkan.translator.emitter import find_variables
from bonsai_mlx.backends.vulkan.translator.ir import BOOL, TRUE, Instruction, Register
from tests import mesa
from tests.backends.vulkan.devices import CheckedDevice, compiler, run_kernel

SIGNATURE = """template <int THREADS>
[[kernel]] void given(const device float *x, device float *y) {}"""


def kernel(*lines, preamble=""):
    body = "".join(f"  {line}\n" for line in (*lines, "ret void"))
    return f"{preamble}define void @kernel(ptr %0, ptr %1) {{\n{body}}}\n"


@pytest.fixture
def apply(monkeypatch, tmp_path):
    """Return a function that applies instructions to pairs of integers, a and b, on the driver.

    `casts` make each of those from its 64 bits. `instructions` have each one's text and the type
    of its result.
    """
    (tmp_path / "given.cu").write_text(SIGNATURE)
    device = CheckedDevice(tmp_path)

    def run(pairs, casts, instructions):
        lines = ["%i = call i32 @gpu_local_index()"]
        for n, name in enumerate("ab"):
            lines.append(f"%at.{name} = getelementptr [2 x i64], ptr %0, i32 %i, i32 {n}")
            lines.append(f"%wide.{name} = load i64, ptr %at.{name}, align 8")
            lines += [cast.format(name) for cast in casts]
        for n, (text, type) in enumerate(instructions):
            lines += [f"%r{n} = {text}", f"%w{n} = zext {type} %r{n} to i64"]
            lines.append(f"%to{n} = getelementptr [64 x i64], ptr %1, i32 {n}, i32 %i")
            lines.append(f"store i64 %w{n}, ptr %to{n}, align 8")
        monkeypatch.setattr(compiler, "module", lambda *_: translate(kernel(*lines), 64))
        output = (len(instructions), 64), "uint64"
        return run_kernel(device, "given", 64, 64, [np.array(pairs, np.uint64)], output).tolist()

    return run


def rules_for(bits):
    """Python's version of each instruction on unsigned a and b. None means undefined."""

    def signed(x):
        return x - (x >> bits - 1 << bits)

    def quotient(a, b):
        a, b = signed(a), signed(b)
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)

    def divides(a, b):
        return b != 0 and quotient(a, b) < 2 ** (bits - 1)

    rules = {name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")}
    rules |= {
        "and": operator.and_,
        "or": operator.or_,
        "shl": lambda a, b: a << b if b < bits else None,
        "lshr": lambda a, b: a >> b if b < bits else None,
        "ashr": lambda a, b: signed(a) >> b if b < bits else None,
        "udiv": lambda a, b: a // b if b else None,
        "urem": lambda a, b: a % b if b else None,
        "sdiv": lambda a, b: quotient(a, b) if divides(a, b) else None,
        "srem": lambda a, b: a - b * quotient(a, b) if divides(a, b) else None,
        "llvm.umin": min,
        "llvm.umax": max,
        "llvm.smin": lambda a, b: min(a, b, key=signed),
        "llvm.smax": lambda a, b: max(a, b, key=signed),
        "llvm.usub.sat": lambda a, b: max(a - b, 0),
        "llvm.abs": lambda a, _: abs(signed(a)),
        "llvm.fshl": lambda a, b: (a << bits | b) << b % bits >> bits,
        "icmp eq": operator.eq,
        "icmp ne": operator.ne,
    }
    for name in ("lt", "le", "gt", "ge"):
        compare = rules[f"icmp u{name}"] = getattr(operator, name)
        rules[f"icmp s{name}"] = lambda a, b, compare=compare: compare(signed(a), signed(b))
    return rules


@pytest.mark.parametrize("bits", [1, 8, 32, 33, 64])
def test_integers_of_any_width_compute_as_llvm_says(bits, apply):
    type, top, rules = f"i{bits}", 2 ** (bits - 1), rules_for(bits)
    values = [n % 2**bits for n in (0, 1, 7, top - 1, top, -3, -1, 0x9E3779B97F4A7C15)]
    pairs, instructions = list(product(values, repeat=2)), []
    for name in rules:
        third = f", {type} %b" if name == "llvm.fshl" else ""
        call = f"call {type} @{name}.{type}({type} %a, {type} %b{third})"
        text = call if name.startswith("llvm") else f"{name} {type} %a, %b"
        instructions.append((text, "i1" if name.startswith("icmp") else type))
    found = apply(pairs, ["%{0} = trunc i64 %wide.{0} to " + type], instructions)
    for (name, rule), results in zip(rules.items(), found, strict=True):
        for pair, result in zip(pairs, results, strict=True):
            assert rule(*pair) is None or rule(*pair) % 2**bits == result, (name, pair)


def test_floats_compare_as_llvm_says_where_one_is_not_a_number(apply):
    values = np.array([0, -0.0, 1, -1, 2, np.inf, -np.inf, np.nan], np.float32)
    a, b = np.array(list(product(values, repeat=2))).T
    ordered, expected = ~np.isnan(a) & ~np.isnan(b), {}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(operator, name)(a, b)
        expected |= {f"o{name}": holds & ordered, f"u{name}": holds | ~ordered}
    casts = ["%{0}.bits = trunc i64 %wide.{0} to i32", "%{0} = bitcast i32 %{0}.bits to float"]
    instructions = [(f"fcmp {name} float %a, %b", "i1") for name in expected]
    found = apply(np.stack([a, b], axis=1).view(np.uint32), casts, instructions)
    assert found == [holds.tolist() for holds in expected.values()]


def test_no_float_operation_may_be_fused_with_another():
    lines = "%2 = load float, ptr %0, align 4", "%3 = fmul float %2, %2", "%4 = fadd float %3, %2"
    spirv = translate(kernel(*lines, "store float %4, ptr %1, align 4"), 32)
    mesa.assert_valid(spirv)
    command = [mesa.PREFIX / "bin/spirv-dis", "-"]
    text = subprocess.run(command, input=spirv, capture_output=True).stdout.decode()
    results = re.findall(r"(%\w+) = OpF(?:Mul|Add)", text)
    assert len(results) == 2 and re.findall(r"OpDecorate (%\w+) NoContraction", text) == results


def test_only_registers_that_change_or_outlive_their_if_or_loop_become_variables():
    def assign(name, source=None):
        return Instruction(
            Register(name, BOOL), "copy", (Register(source, BOOL) if source else TRUE,)
        )

    test = Register("test", BOOL)
    statements = [
        assign("test"),
        assign("twice"),
        If(test, [assign("inner", "test"), assign("from if", "inner"), assign("twice")]),
        Loop(test, [assign("from loop", "from if")]),
        assign("last", "from loop"),
    ]
    assert [each.name for each in find_variables(statements)] == ["twice", "from if", "from loop"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (kernel("%2 = call float @llvm.sqrt.f32(float 2.0)"), "the instruction `llvm.sqrt.f32`"),
        (kernel("%2 = call i64 @llvm.ctpop.i64(i64 1)"), "the instruction `llvm.ctpop.i64`"),
        (kernel("%2 = fcmp uno float 1.0, 2.0"), "the instruction `fcmp uno`"),
        (kernel("call void @llvm.trap()"), "a call of `llvm.trap`"),
        (kernel(preamble="@big = external global [8193 x i32]\n"), "32,772 bytes of threadgroup"),
    ],
    ids=["root", "wide count", "comparison", "trap", "memory"],
)
def test_what_has_no_rule_is_an_error_that_names_it(text, complaint):
    with pytest.raises(BackendError, match=re.escape(complaint)):
        translate(text, 32)
