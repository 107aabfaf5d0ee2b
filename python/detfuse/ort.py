"""detfuse as an execution provider of ONNX Runtime 1.24 or later."""

import os
import threading
from pathlib import Path
from typing import Any

from ._reports import InvalidError, UnavailableError

__all__ = ["devices", "library_path", "session"]

NAME = "detfuse"
_registering = threading.Lock()


def library_path() -> str:
    """For `onnxruntime.register_execution_provider_library`."""
    path = Path(__file__).parent / "lib/libdetfuse_ort.so"
    if not path.exists():
        raise UnavailableError(
            f"{path} is missing: install detfuse again, and do not set DETFUSE_ORT to OFF"
        )
    return str(path)


def devices() -> dict[str, Any]:
    """Registers the library if need be, and gives its devices: "cpu", "cuda:0" and so on."""
    import onnxruntime

    def registered() -> dict[str, Any]:
        ours = [it for it in onnxruntime.get_ep_devices() if it.ep_name == NAME]
        return {it.ep_metadata["device"]: it for it in ours}

    with _registering:
        if not registered():
            onnxruntime.register_execution_provider_library(NAME, library_path())
    return registered()


def _print(value: object) -> str:
    return ",".join(value) if isinstance(value, list | tuple) else str(value)


def session(
    model: str | bytes | os.PathLike[str],
    device: str = "cpu",
    session_options: Any = None,
    **options: object,
) -> Any:
    """An `InferenceSession` in which detfuse runs what it can. `options` are the provider's.

    It adds providers to `session_options`, which so serves one session. On a GPU the rest of the
    model goes to ONNX Runtime's CUDA provider, if it has one.
    """
    import onnxruntime

    known, device = devices(), "cuda:0" if device == "cuda" else device
    if device not in known:
        error = UnavailableError if device.startswith("cuda:") else InvalidError
        raise error(f"there is no device {device!r}; there are {', '.join(known)}")
    settings = session_options or onnxruntime.SessionOptions()
    printed = {key: _print(value) for key, value in options.items() if value is not None}
    settings.add_provider_for_devices([known[device]], printed)
    if device != "cpu" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        settings.add_provider("CUDAExecutionProvider", {"device_id": device.removeprefix("cuda:")})
    # With its fallback, ONNX Runtime would answer a bad option by running without detfuse.
    return onnxruntime.InferenceSession(model, settings, enable_fallback=False)
