"""A progress bar on standard error, if that is a terminal or a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Report: TypeAlias = Callable[[int, int], None]  # how much is done, and of how much


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(label: str, *, shown: bool = True) -> Iterator[Report]:
    """The bar is gone when the work is. Any thread may report."""
    if not (shown and is_watched()):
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
            refresher = bar.live._refresh_thread
    if refresher is not None:
        refresher.join()  # rich only tells it to end
