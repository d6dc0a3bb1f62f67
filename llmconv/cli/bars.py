"""Progress on standard error: a bar on a terminal, and one plain line for each step elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from llmconv.progress import Advance

_showing: list[str] = []  # a terminal has room for one live bar


@contextmanager
def show_step(title: str, total: int | None) -> Iterator[Advance]:
    """Shows one step on standard error, and yields the function that advances it."""
    if _showing or not sys.stderr.isatty():
        started = time.monotonic()
        click.echo(f"{title}...", err=True)
        yield lambda units: None
        if (seconds := time.monotonic() - started) >= 10:
            click.echo(f"{title}: done in {seconds:.0f} s", err=True)
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    _showing.append(title)
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
            task = bars.add_task(title, total=total)
            yield lambda units: bars.advance(task, units)
    finally:
        _showing.pop()
