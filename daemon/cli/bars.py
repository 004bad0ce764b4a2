"""Progress bars on standard error, shown only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TaskID


@contextmanager
def progress_bars(*, hidden: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Gives `show(name, done, total)`. Each name has a bar of its own."""
    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=hidden or not console.is_terminal
    ) as progress:

        def show(name: str, done: int, total: int) -> None:
            if name not in tasks:
                tasks[name] = progress.add_task(name)
            progress.update(tasks[name], completed=done, total=total)

        yield show
