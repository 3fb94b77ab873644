"""Threads for native code that recurses as deep as a request's grammar is nested."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

LONGEST_GRAMMAR = 400_000  # characters, each of which can take some kilobytes of stack
_STACK_BYTES = 1 << 30  # address space only: a stack takes memory as far as it is used
_STARTING = threading.Lock()  # the stack size is a setting of the whole process


def start_deep_thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    with _STARTING:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return thread


def on_deep_stack(function: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    start_deep_thread(run, "octavo-grammar")
    return outcome
