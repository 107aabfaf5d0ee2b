"""Single instructions on awkward values, against Python's integers and NumPy's floats."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import pytest
from sim_harness import Array, compile_cuda, run

REGISTERS = {2: ("short", "h"), 4: ("int", "r"), 8: ("long long", "l")}


def execute(text: str, signature: str, rows: list[tuple[Any, ...]], arch: int = 80) -> Array:
    """Runs `text` on each row. `signature` has NumPy's type codes, the result's first."""
    kinds = [REGISTERS[np.dtype(letter).itemsize] for letter in signature]
    parameters = ", ".join(f"{kind}* p{i}" for i, (kind, _) in enumerate(kinds))
    inputs = ", ".join(f'"{kinds[i][1]}"(p{i}[t])' for i in range(1, len(kinds)))
    if ";" not in text:
        text += " " + ", ".join(f"%{i}" for i in range(len(kinds))) + ";"
    source = f"""extern "C" __global__ void k({parameters}, int n) {{
      const int t = blockIdx.x * 32 + threadIdx.x;
      if (t < n) asm("{{ .reg .pred p, q; {text} }}" : "={kinds[0][1]}"(p0[t]) : {inputs}); }}"""
    columns = [np.array(c, t) for c, t in zip(zip(*rows, strict=True), signature[1:], strict=True)]
    out = np.zeros(len(rows), signature[0])
    grid = len(rows) // 32 + 1
    return run(compile_cuda(source, arch), out, *columns, len(rows), arch=arch, grid=grid)


def samples(letter: str) -> list[Any]:
    dtype = np.dtype(letter)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        values = np.array([0, 1, 0.1, 0.5, 1.5, 2.5, 777.7, info.max, info.smallest_subnormal])
        return list(np.array([*values, *-values, np.inf, -np.inf, np.nan], dtype))
    top = 1 << (8 * dtype.itemsize - 1)
    bits = [0, 1, 5, 16, 31, 32, 33, 64, 300, 0x9E3779B97F4A7C15, top - 1, top, -7, -1]
    return list(np.array([b % 2**64 for b in bits], np.uint64).astype(dtype).tolist())


def signed(value: int, bits: int) -> int:
    return (value + (1 << (bits - 1))) % (1 << bits) - (1 << (bits - 1))


def quotient(a: int, b: int) -> int:
    return math.trunc(Fraction(a, b)) if b else -1


def extract(a: int, position: int, length: int) -> int:
    return signed(a >> (position & 255), length & 255) if length & 255 else 0


def insert(a: int, b: int, position: int, length: int) -> int:
    field = ((1 << (length & 255)) - 1) << (position & 255)
    return b & ~field | a << (position & 255) & field


def permute(a: int, b: int, c: int) -> int:
    data = (b << 32 | a).to_bytes(8, "little")
    picks = [(data[c >> i & 7], c >> i & 8) for i in (0, 4, 8, 12)]
    return int.from_bytes(bytes((x >> 7) * 255 if sign else x for x, sign in picks), "little")


def to_integer(x: Any, rounder: Callable[[float], int], low: int, high: int, nan: int = 0) -> int:
    return nan if np.isnan(x) else max(low, min(high, rounder(max(-1e30, min(1e30, float(x))))))


def directed(exact: Any, dtype: Any, upward: bool) -> Any:
    """Rounds a float64 or an integer toward an infinity."""
    near = dtype(exact)
    wrong = float(near) < exact if upward else float(near) > exact
    return np.nextafter(near, dtype(np.inf if upward else -np.inf)) if wrong else near


def bf16(x: Any) -> int:
    bits = int(np.float32(x).view(np.uint32))
    return 0x7FFF if np.isnan(x) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def f16(x: Any) -> int:
    return 0x7FFF if np.isnan(x) else int(np.float16(x).view(np.uint16))


def flush(x: Any) -> Any:
    return np.copysign(np.float32(0), x) if abs(x) < np.finfo(np.float32).tiny else x


def ordered(a: Any, b: Any) -> list[Any]:
    return sorted((x for x in (a, b) if x == x), key=lambda x: (x, not np.signbit(x))) or [a]


def compare(opcode: str) -> str:
    return f"{opcode} p, %1, %2; selp.u32 %0, 1, 0, p;"


CASES: list[tuple[str, str, Callable[..., Any]]] = [
    ("add.s16", "hhh", lambda a, b: a + b),
    ("add.sat.s32", "iii", lambda a, b: max(-(2**31), min(2**31 - 1, a + b))),
    ("sub.s64", "qqq", lambda a, b: a - b),
    ("mul.hi.s32", "iii", lambda a, b: a * b >> 32),
    ("mul.hi.u64", "QQQ", lambda a, b: a * b >> 64),
    ("mul.wide.s16", "ihh", lambda a, b: a * b),
    ("mad.wide.u32", "QIIQ", lambda a, b, c: a * b + c),
    ("mad.lo.s64", "qqqq", lambda a, b, c: a * b + c),
    ("mul24.hi.s32", "iii", lambda a, b: signed(a, 24) * signed(b, 24) >> 16),
    ("add.cc.u32 %0, %1, %2; addc.u32 %0, 0, 0;", "III", lambda a, b: (a + b) >> 32),
    ("sub.cc.u64 %0, %1, %2; subc.u64 %0, 0, 0;", "QQQ", lambda a, b: -(a < b)),
    (
        ".reg .u32 x; mad.lo.cc.u32 x, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0;",
        "IIII",
        lambda a, b, c: (a * b + c) >> 32,
    ),
    ("div.s32", "iii", quotient),
    ("div.u64", "QQQ", quotient),
    ("rem.s64", "qqq", lambda a, b: a - quotient(a, b) * b if b else -1),
    ("min.u32", "III", min),
    ("max.s16", "hhh", max),
    ("abs.s32", "ii", abs),
    ("neg.s64", "qq", lambda a: -a),
    ("sad.s32", "iiii", lambda a, b, c: abs(a - b) + c),
    (
        "dp4a.s32.u32",
        "iiIi",
        lambda a, b, c: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
    ),
    ("not.b64", "qq", lambda a: ~a),
    ("lop3.b32 %0, %1, %2, %3, 0xb4;", "IIII", lambda a, b, c: a ^ (b & ~c)),
    ("shl.b32", "III", lambda a, n: a << min(n, 32)),
    ("shr.s64", "qqI", lambda a, n: a >> n),
    ("shr.u16", "HHI", lambda a, n: a >> n),
    ("shf.l.wrap.b32", "IIII", lambda a, b, n: (b << 32 | a) << (n & 31) >> 32),
    ("shf.r.clamp.b32", "IIII", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("prmt.b32", "IIII", permute),
    ("bfe.s32", "iiII", extract),
    ("bfe.u64", "QQII", lambda a, p, n: a >> (p & 255) & ((1 << (n & 255)) - 1)),
    ("bfi.b32", "IIIII", insert),
    ("bmsk.wrap.b32", "III", lambda a, b: ((1 << (b & 31)) - 1) << (a & 31)),
    ("szext.clamp.s32", "iiI", lambda a, n: signed(a, min(n, 32)) if n else 0),
    ("popc.b64", "IQ", int.bit_count),
    ("clz.b32", "II", lambda a: 32 - a.bit_length()),
    ("bfind.s32", "ii", lambda a: max(a, ~a).bit_length() - 1),
    ("brev.b32", "II", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("mov.b64 %0, {%1, %2, %2, %1};", "QHH", lambda a, b: a | b << 16 | b << 32 | a << 48),
    ("mov.b64 {_, _, %0, _}, %1;", "HQ", lambda a: a >> 32),
    ("slct.s32.f32", "iiif", lambda a, b, c: a if c >= 0 else b),
    (compare("setp.lt.s64"), "Iqq", lambda a, b: a < b),
    (compare("setp.hs.u16"), "IHH", lambda a, b: a >= b),
    (compare("setp.ne.f32"), "Iff", lambda a, b: a < b or a > b),
    (compare("setp.leu.f64"), "Idd", lambda a, b: not a > b),
    (compare("setp.gt.f16"), "Iee", lambda a, b: a > b),
    (
        "setp.eq.s32 p, %1, 1; setp.lt.and.s32 p|q, %1, %2, !p; selp.u32 %0, 1, 0, q;",
        "Iii",
        lambda a, b: a >= b and a != 1,
    ),
    ("set.nan.f32.f32", "fff", lambda a, b: np.isnan(a) or np.isnan(b)),
    ("testp.finite.f32 p, %1; selp.u32 %0, 1, 0, p;", "If", np.isfinite),
    ("add.f32", "fff", np.add),
    ("add.sat.f32", "fff", lambda a, b: min(a + b, 1) if a + b > 0 else 0),
    ("mul.ftz.f32", "fff", lambda a, b: flush(flush(a) * flush(b))),
    ("mul.rp.f32", "fff", lambda a, b: directed(float(a) * float(b), np.float32, True)),
    ("fma.rn.f32", "ffff", lambda a, b, c: float(a) * float(b) + float(c)),
    ("div.rn.f64", "ddd", np.divide),
    ("sqrt.rn.f32", "ff", np.sqrt),
    ("rcp.rn.f32", "ff", np.reciprocal),
    ("ex2.approx.f32", "ff", lambda a: np.exp2(np.float64(a))),
    ("tanh.approx.f32", "ff", lambda a: np.tanh(np.float64(a))),
    ("min.f32", "fff", lambda a, b: ordered(a, b)[0]),
    ("max.NaN.f32", "fff", lambda a, b: ordered(a, b)[-1] if a == a and b == b else np.nan),
    ("copysign.f32", "fff", lambda a, b: np.copysign(b, a)),
    ("mul.f16", "eee", np.multiply),
    ("fma.rn.f16", "eeee", lambda a, b, c: float(a) * float(b) + float(c)),
    (
        "mov.b32 %0, {%1, %2}; add.f16x2 %0, %0, %0;",
        "Iee",
        lambda a, b: f16(a + a) | f16(b + b) << 16,
    ),
    ("cvt.s64.s32", "qi", int),
    ("cvt.s64.u32", "qI", int),
    ("cvt.s32.s8", "ii", lambda a: signed(a, 8)),
    ("cvt.s16.u64", "qQ", lambda a: signed(a, 16)),
    ("cvt.sat.u8.s32", "Ii", lambda a: max(0, min(255, a))),
    ("cvt.rn.f32.s32", "fi", float),
    ("cvt.rm.f32.u64", "fQ", lambda a: directed(a, np.float32, False)),
    ("cvt.rn.f16.s32", "ei", float),
    ("cvt.rzi.s32.f32", "if", lambda a: to_integer(a, math.trunc, -(2**31), 2**31 - 1)),
    ("cvt.rni.sat.s8.f32", "if", lambda a: to_integer(a, round, -128, 127)),
    ("cvt.rpi.u64.f32", "Qf", lambda a: to_integer(a, math.ceil, 0, 2**64 - 1, 2**63)),
    ("cvt.rmi.f32.f32", "ff", np.floor),
    ("cvt.rni.f64.f64", "dd", np.rint),
    ("cvt.rn.f32.f64", "fd", float),
    ("cvt.rp.f16.f32", "ef", lambda a: directed(float(a), np.float16, True)),
    ("cvt.rn.f16x2.f32", "Iff", lambda a, b: f16(a) << 16 | f16(b)),
    ("cvt.rn.bf16x2.f32", "Iff", lambda a, b: bf16(a) << 16 | bf16(b)),
    ("cvt.rn.relu.satfinite.f16.f32", "ef", lambda a: 0 if a <= 0 else np.minimum(a, 65504)),
]


def assert_same(actual: Array, expected: Array) -> None:
    np.testing.assert_array_equal(actual, expected)
    numbers = expected == expected
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize(("text", "signature", "reference"), CASES, ids=[c[0] for c in CASES])
def test_instruction(text: str, signature: str, reference: Callable[..., Any]) -> None:
    rows = list(itertools.product(*map(samples, signature[1:])))
    with np.errstate(all="ignore"):
        values = [reference(*row) for row in rows]
        if np.dtype(signature[0]).kind == "f":
            expected = np.array([float(v) for v in values]).astype(signature[0])
        else:
            expected = np.array([int(v) % 2**64 for v in values], np.uint64).astype(signature[0])
    assert_same(execute(text, signature, rows), expected)


def test_every_f16_widens() -> None:
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_same(execute("cvt.f32.f16", "fe", [(h,) for h in halves]), halves.astype(np.float32))


def test_narrowing_at_and_beside_every_tie() -> None:
    ties = np.arange(1 << 20, dtype=np.uint32)[::3] << 12
    floats = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    floats = floats[(abs(floats) > 2.0**-27) & (abs(floats) < 2.0**17)]
    rows = [(x,) for x in floats]
    with np.errstate(over="ignore"):
        assert_same(execute("cvt.rn.f16.f32", "ef", rows), floats.astype(np.float16))
    assert execute("cvt.rn.bf16.f32", "Hf", rows).tolist() == [bf16(x) for x in floats]
    fraction, exponent = np.frexp(floats.astype(np.float64))
    away = np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, fraction)), exponent - 11)
    assert_same(execute("cvt.rna.tf32.f32", "ff", rows), away)
