"""Finds out which of PyTorch's functions is calling, where it offers no hook that would say."""

import inspect
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """The calls that are under way on this thread, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calls(module: str, function: str = "") -> list[FrameType]:
    """Those that are in a module or a package, of any function unless one is named."""
    return [
        frame
        for frame in frames()
        if frame.f_globals.get("__name__", "").startswith(module)
        and function in ("", frame.f_code.co_name)
    ]
