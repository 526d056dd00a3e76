"""A fast path is used only if it gives what the plain way gives. Otherwise the run says why it is off."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from ppo_lightning.errors import first_line, is_out_of_memory

Status = Literal[True] | str
"""True if a fast path is on, and otherwise the reason why it is off."""
FastPaths = dict[str, Status]

TURNED_OFF = "hardware.kernels=false"


def checked(agrees: Callable[[], bool]) -> Status:
    """Run a fast path's comparison with the plain way. A path that raises is off, like one that disagrees."""
    try:
        return True if agrees() else "its result differs from the plain way's"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = getattr(error, "inner_exception", error)  # torch.compile wraps its back end's errors.
        return f"it failed ({first_line(cause)[:200]})"


def is_close(fast: Tensor, plain: Tensor, is_float32: bool) -> bool:
    """Tell whether two results differ by no more than rounding does in a deep model."""
    return bool((fast.float() - plain.float()).norm() <= (1e-3 if is_float32 else 0.1) * plain.float().norm())


def describe(paths: FastPaths) -> str:
    """Return a line for the paths that are on, and one for each reason why some are off."""
    names: dict[Status, list[str]] = {True: []}
    for name, status in paths.items():
        names.setdefault(status, []).append(name)
    on = f"Fast paths: {', '.join(names.pop(True)) or 'none'}"
    return "\n".join([on, *(f"  off: {', '.join(off)}: {reason}" for reason, off in names.items())])
