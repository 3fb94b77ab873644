"""A progress bar on standard error, if that is a terminal or a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

ProgressCallback: TypeAlias = Callable[[int, int], None]  # a progress callback, which takes (done, total)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(label: str, *, shown: bool = True) -> Iterator[ProgressCallback]:
    """Shows a bar until the block ends, and yields the callback that moves it, from any thread."""
    if not (shown and _is_interactive()):
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns()[1:-1], progress.TimeElapsedColumn())
    with progress.Progress(
        label, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=None)
        try:
            yield lambda done, total: bar.update(task, completed=done, total=total)
        finally:
            refresh_thread = bar.live._refresh_thread
    if refresh_thread is not None:
        refresh_thread.join()  # rich tells it to end, but does not wait for it
