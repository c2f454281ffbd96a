"""Progress bars and status lines for terminals and notebooks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock, Timer

lazy from tqdm import tqdm

type ProgressCallback = Callable[[int], object]  # takes the number of items just completed

_STATUS_DELAY_SECONDS = 2.0
_STATUS_LOCK = Lock()
_ACTIVE_CALLBACK: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


@contextmanager
def show_progress(total: int, unit: str, counts_nested: bool = True) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a bar of `total` items, shown after a second in an interactive session.

    A nested call creates no bar. Its items count towards this bar if `counts_nested`, and are otherwise ignored.
    """
    if (outer_callback := _ACTIVE_CALLBACK.get()) is not None:
        yield outer_callback
        return
    with ExitStack() as stack:
        callback = _create_lazy_bar(stack, total, unit) if _is_interactive() else _ignore_progress
        stack.callback(_ACTIVE_CALLBACK.reset, _ACTIVE_CALLBACK.set(callback if counts_nested else _ignore_progress))
        yield callback


@contextmanager
def show_status(message: str) -> Iterator[None]:
    """Show `message` in an interactive session, from two seconds into the block until its end."""
    with ExitStack() as stack:
        # Threads compile side by side, and one line is enough.
        if _is_interactive() and _STATUS_LOCK.acquire(blocking=False):
            stack.callback(_STATUS_LOCK.release)
            line_stack = stack.enter_context(ExitStack())
            timer = Timer(_STATUS_DELAY_SECONDS, lambda: line_stack.push(tqdm(bar_format=message, leave=False)))
            timer.start()
            stack.callback(timer.join)
            stack.callback(timer.cancel)
        yield


def _is_interactive() -> bool:
    try:
        return sys.stderr.isatty() or "ipykernel" in sys.modules
    except (AttributeError, OSError, ValueError):  # fmt: skip
        return False  # sys.stderr may be None, closed, or have only a write() method


def _create_lazy_bar(stack: ExitStack, total: int, unit: str) -> ProgressCallback:
    """Return the callback of a bar that is created on its first update, so that compilation alone never shows it."""

    @cache
    def get_bar() -> tqdm:
        return stack.enter_context(tqdm(total=total, unit=f" {unit}", delay=1, leave=False))

    return lambda item_count: get_bar().update(item_count)


def _ignore_progress(item_count: int) -> None:
    pass
