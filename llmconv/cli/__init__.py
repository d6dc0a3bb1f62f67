"""The command line: arguments in, results out. Commands import what they need, so that `--help` is instant."""

import click

import llmconv
from llmconv.cli import conversion, exploring, releasing
from llmconv.cli.outcome import Program
from llmconv.options import TARGET_OPTIONS

_FIXED = (releasing.verify, releasing.publish, exploring.inspect)
_FOR_ALL_TARGETS = {"validate": conversion.validate, "generate": exploring.generate, "doctor": exploring.doctor}


class Commands(Program):
    """Builds each command when it is asked for, from the targets that are registered by then."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*TARGET_OPTIONS, *_FOR_ALL_TARGETS, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in TARGET_OPTIONS:
            return conversion.converter(cmd_name)
        return _FOR_ALL_TARGETS[cmd_name]() if cmd_name in _FOR_ALL_TARGETS else self.commands.get(cmd_name)


@click.group(
    cls=Commands, commands=_FIXED, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
)
@click.version_option(llmconv.__version__, prog_name="llmconv")
def main() -> None:
    """Convert a Hugging Face causal language model for an inference runtime, and publish it only if it computes what
    its source computes.

    \b
    Exit codes: 0 done, 1 the artifact differs, 2 bad usage or source,
    3 the target cannot compute this model, 4 a fault of the machine.
    """
