"""Run recursive tree algorithms on every syntax tree that Python compiles."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

# The compiler accepts trees about 50,000 levels deep, and a visitor uses up to ten frames for each level.
_RECURSION_LIMIT = 1_000_000
_STACK_BYTES = 2**29  # address space: only the pages that are used become resident
_LIMIT_LOCK = threading.Lock()  # the recursion limit and the stack size are process-wide
_thread_state = threading.local()


def allow_deep_recursion[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return a wrapper that, after a RecursionError, calls `function` again in a thread with a large stack.

    `function` must not modify its arguments, because it may be called twice.
    """

    @wraps(function)
    def call_with_retry(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except RecursionError:
            if getattr(_thread_state, "has_large_stack", False):
                raise
        return _call_with_large_stack(lambda: function(*args, **kwargs))

    return call_with_retry


def _call_with_large_stack[R](function: Callable[[], R]) -> R:
    with _LIMIT_LOCK:
        recursion_limit, stack_bytes = sys.getrecursionlimit(), threading.stack_size(_STACK_BYTES)
        sys.setrecursionlimit(max(recursion_limit, _RECURSION_LIMIT))
        try:
            with ThreadPoolExecutor(1, initializer=setattr, initargs=(_thread_state, "has_large_stack", True)) as pool:
                return pool.submit(function).result()
        finally:
            threading.stack_size(stack_bytes)
            sys.setrecursionlimit(recursion_limit)
