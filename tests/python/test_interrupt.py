"""Ctrl-C during a compilation."""

import os
import signal
import subprocess
import sys

import pytest

# A compilation writes its dump's first graph as it starts, and its plan only if it ends.
PRELUDE = """
import os, pathlib, signal, sys, threading, time
import numpy as np
import detfuse

folder = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)

def chain(length):
    lines = (f"%k{i} = constant {i + 1}e-4 : f32[1]  %a{i} = add(%t{i}, %k{i})  "
             f"%t{i + 1} = tanh(%a{i})" for i in range(length))
    return f"graph @g(%t0: f32[1,8,h,w]) {{ {' '.join(lines)} return %t{length} }}".encode()

def interrupt(ready):
    def press():
        while not ready():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=press, daemon=True).start()

def compile_long(device):
    interrupt(lambda: any(folder.glob("*.dfir")))
    detfuse.compile(chain(2000), device=device, threads=1, cache_dir="", dump_dir=folder)

def check_health(device):
    y = detfuse.compile(chain(1), device=device, cache_dir="")(np.ones((1, 8, 1, 1), np.float32))
    assert np.allclose(y, np.tanh(1.0001))
"""


def run(script, folder):
    words = [sys.executable, "-c", PRELUDE + script, folder]
    return subprocess.run(words, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_the_work_stops_and_the_process_compiles_again(tmp_path, device):
    script = f"""
try:
    compile_long({device!r})
except KeyboardInterrupt:
    if os.fork() == 0:  # It waits for the work to end.
        check_health({device!r})
        os._exit(0)
    assert os.wait()[1] == 0
    check_health({device!r})
    sys.exit(7)"""
    done = run(script, tmp_path)
    assert done.returncode == 7, done.stderr
    assert not (tmp_path / "plan.txt").exists()


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_an_uncaught_interrupt_ends_python_as_usual(tmp_path, device):
    done = run(f"compile_long({device!r})", tmp_path)
    assert done.returncode == -signal.SIGINT and done.stderr.endswith("KeyboardInterrupt\n")
    assert not (tmp_path / "plan.txt").exists()


def test_work_that_cannot_stop_holds_up_neither_the_caller_nor_the_exit(tmp_path):
    """The compilation opens its compiler, which is a pipe that never gives a byte."""
    os.mkfifo(tmp_path / "pipe")
    script = """
os.environ["DETFUSE_LLVM"] = str(folder / "pipe")
interrupt(lambda: os.open(folder / "pipe", os.O_WRONLY))
try:
    detfuse.compile(chain(1), device="cpu")
except KeyboardInterrupt:
    print("interrupted")
    sys.exit(7)"""
    done = run(script, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (7, "interrupted\n", "")
