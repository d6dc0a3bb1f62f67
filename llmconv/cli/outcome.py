"""Runs a command, and turns its result or error into output and an exit code."""

import atexit
import functools
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from llmconv.cli import streams
from llmconv.errors import ArtifactError, LlmconvError, MachineError, as_machine_error
from llmconv.report import Finding, Report
from llmconv.system import progress
from llmconv.verdict import make_failed_report

# transformers and torch read most of these variables on import, so only the command line can set them in time.
ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "THP_MEM_ALLOC_ENABLE": "1",  # without huge pages, a new tensor's page faults cost more than filling it
    "OMP_WAIT_POLICY": "PASSIVE",  # idle threads that spin would starve the writer's threads and other jobs
    "GOMP_SPINCOUNT": "20000",  # but spin briefly between two operations, because waking a thread is slow
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # the checks load no values, so the loader's threads would only fight for the GIL
}
# For the three generations; Python's defaults are 700, 10 and 10. Imports and plans allocate millions of objects that
# are not garbage, and collecting an older generation visits them all again.
COLLECTION_THRESHOLDS = (20_000, 200, 10)


class Interrupted(LlmconvError):
    """The user or a pipeline stopped the run."""

    exit_code = 130


class Program(click.Group):
    """A group of commands that, with `--json`, answers even a mistyped flag with one JSON object."""

    def invoke(self, ctx: click.Context) -> Any:
        wants_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if wants_json:
                _print_json(_report_error(LlmconvError("bad-usage", error.format_message())))
            raise

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        atexit.register(gc.freeze)  # saves a second of garbage-collecting torch and transformers at exit
        thresholds = gc.get_threshold()
        gc.set_threshold(*COLLECTION_THRESHOLDS)
        try:
            return super().main(args, *rest, **options)
        finally:
            gc.set_threshold(*thresholds)


def reporting(command: Callable[..., Report]) -> Callable[..., None]:
    """Wraps a command so that it prints its `Report`, writes the requested report files and exits with the right code.

    The wrapper also adds the `--verbose` flag to the command.
    """

    @click.option("--verbose", is_flag=True, help="Also print every figure, note, rewrite, limit and code snippet.")
    @functools.wraps(command)
    def run(as_json: bool, verbose: bool, **arguments: Any) -> None:
        from llmconv.cli import terminal
        from llmconv.cli.report_files import ReportFiles

        files = ReportFiles(arguments)
        try:
            with _guard_command():
                files.prepare()
                report = command(**arguments)
            code = 1 if report.verdict == "fail" else 0
        except LlmconvError as error:
            report, code = _report_error(error), error.exit_code
        try:
            files.write(report)
        except MachineError as error:
            terminal.show_error(error.message)
            code = code or error.exit_code
        if as_json:
            _print_json(report)
        if report.verdict == "error":
            terminal.show_error(report.findings[0].message)
        elif not as_json:
            terminal.show_report(report, verbose)
        sys.exit(code)

    return run


def emit(work: Callable[[], Any], as_json: bool, show: Callable[[Any], None]) -> None:
    """Runs `work`, and prints its plain result as JSON or through `show`."""
    from llmconv.cli import terminal

    try:
        with _guard_command():
            result = work()
    except LlmconvError as error:
        if as_json:
            _print_json(_report_error(error))
        terminal.show_error(error.message)
        sys.exit(error.exit_code)
    if as_json:
        click.echo(streams.format_json(result))
    else:
        show(result)


@contextmanager
def _guard_command() -> Iterator[None]:
    """Reserves standard output for the result, and converts every failure into an `LlmconvError`."""
    from llmconv.cli.bars import show_step

    token = progress.display.set(show_step)
    # CI systems cancel a job with SIGTERM. Treating it as Ctrl-C removes the staging folder and stops any ranks.
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler) if on_main_thread else None
    try:
        with as_machine_error(), streams.capture_library_output():
            yield
    except KeyboardInterrupt:
        raise Interrupted("interrupted", "Interrupted.") from None
    except Exception as error:
        if isinstance(error, LlmconvError) or os.environ.get("LLMCONV_DEBUG"):
            raise
        message = f"{type(error).__name__}: {error}. This is a bug in llmconv. LLMCONV_DEBUG=1 shows the traceback."
        raise MachineError("internal-error", message) from error
    finally:
        progress.display.reset(token)
        if on_main_thread:
            signal.signal(signal.SIGTERM, previous_handler)


def _report_error(error: LlmconvError) -> Report:
    message = error.message.encode(errors="backslashreplace").decode()  # a quoted name may not be UTF-8
    findings = [Finding(code=error.code, severity="error", message=message)]
    if isinstance(error, ArtifactError):
        return error.report or make_failed_report(findings)
    return Report(verdict="error", findings=findings)


def _print_json(report: Report) -> None:
    click.echo(streams.format_json(json.loads(report.model_dump_json())))
