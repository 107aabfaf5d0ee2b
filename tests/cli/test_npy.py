"""A `.npy` header means what it does to NumPy."""

import struct
import warnings

import numpy as np
import pytest
from cli_harness import detfuse

TYPES = {"float32": "f32", "float16": "f16", "int32": "i32", "int64": "i64", "int8": "i8"}
TYPES |= {"uint8": "u8", "bool": "bool"}
CODES = [*np.typecodes["All"], "f2", "f4", "f8", "f04", "i1", "i2", "i4", "i8", "u1", "u4", "b1"]
SPELLINGS = [order + code for order in ["", "<", ">", "=", "|"] for code in CODES]
SPELLINGS += [*(it for it in np.sctypeDict if isinstance(it, str)), "()f4", "()>i4", "1f4"]
HEADERS = [
    "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }",
    "{u'descr': u'<f4', u'fortran_order': True, u'shape': (2L,3L)}",
    '{"shape":(2,3,),"fortran_order":True,"descr":">f4"}',
    "  {'shape': (0x2, 0b1_1),  # It's a comment.\r\n\t'descr': r'f4', 'fortran_order': (False)}",
    "{'''descr''': '\\x3c' \"f\" '\\u0034', 'fortran_order': False, \\\n 'shape': ((+2), 0o3)}",
    "{'descr': 'i1', 'descr': ('<f4', ()), 'fortran_order': False, 'shape': ((2, 3))}",
]


def save(path, header, data, version=1):
    size = struct.pack("<H" if version == 1 else "<I", len(header))
    path.write_bytes(b"\x93NUMPY" + bytes([version, 0]) + size + header.encode() + data)
    return path


def pass_through(folder, files, arrays, status=0):
    """Runs a model whose outputs are its inputs."""
    ports = [
        f"%x{i}: {TYPES.get(x.dtype.name, 'f32')}{list(x.shape)}" for i, x in enumerate(arrays)
    ]
    results = [f'%x{i} as "y{i}"' for i in range(len(arrays))]
    (folder / "m.dfir").write_text(
        f"graph @g({', '.join(ports)}) {{ return {', '.join(results)} }}"
    )
    inputs = [f"--input=x{i}={file}" for i, file in enumerate(files)]
    words = [folder / "m.dfir", *inputs, "--output-dir", folder, "--device=ref"]
    return detfuse("run", *words, status=status)


def assert_read_as_numpy_does(folder, files):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of files from Python 2.
        arrays = [np.load(file) for file in files]
    pass_through(folder, files, arrays)
    for i, wanted in enumerate(arrays):
        np.testing.assert_array_equal(np.load(folder / f"y{i}.npy"), wanted, str(files[i]))


def test_every_spelling_of_a_supported_type(tmp_path):
    files = []
    for descr in SPELLINGS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of deprecated ones.
            dtype = np.dtype(descr).base
        if dtype.name in TYPES:
            header = repr({"descr": descr, "fortran_order": False, "shape": (3,)})
            data = np.arange(3).astype(dtype).tobytes()
            files.append(save(tmp_path / f"{len(files)}.npy", header, data))
    assert len(files) > 100
    assert_read_as_numpy_does(tmp_path, files)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_way_to_write_the_dict(version, tmp_path):
    data = np.arange(6, dtype="f").tobytes()
    headers = [it for it in HEADERS if version < 3 or "2L" not in it]
    files = [save(tmp_path / f"{i}.npy", it, data, version) for i, it in enumerate(headers)]
    assert_read_as_numpy_does(tmp_path, files)


@pytest.mark.parametrize(
    "dtype, name",
    [(it, it) for it in ["float64", "int16", "uint16", "uint32", "uint64", "complex64", "object"]]
    + [("U3", "text"), ([("a", "f4")], "a structure")],
)
def test_another_type_is_named_with_the_cure(dtype, name, tmp_path):
    np.save(tmp_path / "x.npy", x := np.zeros(3, dtype))
    said = pass_through(tmp_path, [tmp_path / "x.npy"], [x], status=1).stderr
    assert name in said and "save it as float32" in said


@pytest.mark.parametrize(
    "header, version, words",
    [
        ("{'descr': 'f4', 'fortran_order': False, 'shape': (3)}", 1, "not a tuple"),
        ("{'descr': 'f4', 'fortran_order': 'False', 'shape': (3,)}", 1, "fortran_order"),
        ("{'descr': 'f4', 'fortran_order': False, 'shape': (1 3)}", 1, "expected a comma"),
        ("{'descr': 'f4', 'fortran_order': False, 'shape': (3,)}", 4, "version 4"),
        ("{'descr': 'f4", 1, "closing quote"),
        ("(" * 9000, 1, "too deeply"),
    ],
    ids=lambda it: str(it)[-20:],
)
def test_a_header_that_numpy_refuses(header, version, words, tmp_path):
    file = save(tmp_path / "x.npy", header, bytes(12), version)
    assert words in pass_through(tmp_path, [file], [np.zeros(3, "f")], status=1).stderr


def test_an_archive_is_called_one(tmp_path):
    np.savez(tmp_path / "x.npz", x := np.zeros(3, "f"))
    assert ".npz, not" in pass_through(tmp_path, [tmp_path / "x.npz"], [x], status=1).stderr
