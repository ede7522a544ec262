"""Inspects the call stack to find which PyTorch function is calling, where no hook tells us."""

import inspect
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """Yields the frames of this thread's call stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calls(module: str, function: str = "") -> list[FrameType]:
    """Returns the stack frames in a `module` or package, or only those of its `function`."""
    return [
        frame
        for frame in frames()
        if frame.f_globals.get("__name__", "").startswith(module)
        and function in ("", frame.f_code.co_name)
    ]
