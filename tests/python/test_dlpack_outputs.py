"""An `out` is written where it lies, or refused."""

import array
import ctypes

import numpy as np
import pytest

import detfuse

X = np.ones(3, np.float32)


@pytest.fixture(scope="module")
def negate():
    return detfuse.compile(b"graph @g(%x: f32[3]) { %y = neg(%x) return %y }", device="cpu")


class Wrapper:
    def __init__(self):
        self.array = np.zeros(3, np.float32)


class CopiesIfItMay(Wrapper):
    def __dlpack__(self, copy=None, **rest):
        return self.array.__dlpack__(copy=copy is not False, **rest)


class PredatesVersions(Wrapper):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class PredatesCopy(Wrapper):
    def __dlpack__(self, max_version=None):
        return self.array.__dlpack__(max_version=max_version)


class GivesItsArray(Wrapper):
    def __array__(self, dtype=None, copy=None):
        return self.array


class CopiesRegardless(Wrapper):
    def __dlpack__(self, max_version=None):
        return self.array.__dlpack__(max_version=max_version, copy=True)


class MustCopy(Wrapper):
    def __dlpack__(self, copy=None, **rest):
        if copy is False:
            raise BufferError("it is compressed")
        return self.array.copy().__dlpack__(**rest)


class GivesACopy(Wrapper):
    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


class FromTheFuture(Wrapper):
    def __dlpack__(self, **options):
        capsule, pointer = self.array.__dlpack__(**options), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_uint32.from_address(pointer(capsule, b"dltensor_versioned")).value = 2
        return capsule


@pytest.mark.parametrize("kind", [CopiesIfItMay, PredatesVersions, PredatesCopy, GivesItsArray])
def test_a_producer_that_can_share_is_written(negate, kind):
    negate.run([X], [out := kind()])
    assert out.array.tolist() == [-1] * 3
    assert negate(out).tolist() == [1] * 3


def test_a_buffer_is_written(negate):
    negate.run([X], [out := array.array("f", [0] * 3)])
    assert out.tolist() == [-1] * 3


@pytest.mark.parametrize(
    "out, words",
    [
        (CopiesRegardless(), "was exported as a copy"),
        (MustCopy(), "cannot be written in place: it is compressed"),
        (GivesACopy(), "cannot be written in place: NumPy copies a GivesACopy"),
        (list(X), "cannot be written in place: NumPy copies a list"),
        (FromTheFuture(), "is of DLPack 2"),
    ],
)
def test_any_other_is_refused(negate, out, words):
    with pytest.raises(TypeError, match=f"output 0 {words}"):
        negate.run([X], [out])


@pytest.mark.parametrize("kind", [CopiesRegardless, MustCopy, GivesACopy])
def test_an_input_may_be_a_copy(negate, kind):
    x = kind()
    x.array += 2
    assert negate(x).tolist() == [-2] * 3
