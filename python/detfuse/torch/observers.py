"""The modes that follow a call's ops. detfuse's own work is hidden from those that it knows."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from .meter import Meter


def is_observed() -> bool:
    """Whether another tool wants to see each op, or to change it."""
    modes = torch.overrides._get_current_function_mode_stack()
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or any(type(it) is not DeviceContext for it in modes)
    )


class Unobserved:
    """Sets the meters aside, and NNCF's mode if it is given."""

    def __init__(self, nncf_mode: Any = None) -> None:
        self._nncf_mode, self._modes = nncf_mode, list[Any]()

    def __enter__(self) -> None:
        while count := torch._C._len_torch_function_stack():
            mode = torch._C._get_function_stack_at(count - 1)
            if type(mode) is not Meter and mode is not self._nncf_mode:
                break
            self._modes.append(torch._C._pop_torch_function_stack())

    def __exit__(self, *error: Any) -> None:
        while self._modes:
            torch._C._push_on_torch_function_stack(self._modes.pop())
