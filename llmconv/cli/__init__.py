"""The command line: arguments in, results out. Commands import what they need, so that `--help` is instant."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import llmconv
from llmconv.cli.outcome import Program, emit, reporting

Decorator = Callable[[Callable], Callable]
FILE = click.Path(dir_okay=False, path_type=Path)


def stacked(*decorators: Decorator) -> Decorator:
    def apply(function: Callable) -> Callable:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
revision = click.option("--revision", metavar="REV", help="The Hub branch, tag or commit.")
neuron_python = click.option(
    "--neuron-python",
    type=FILE,
    help="The Python that has transformers-neuronx.  [default: $LLMCONV_NEURON_PYTHON]",
)
checking = stacked(
    revision,
    click.option(
        "--check",
        type=click.Choice(["auto", "emulator", "graph", "device", "none"], case_sensitive=False),
        default="auto",
        help="The evidence to gather. auto runs the emulator, then the strongest level that this machine can.",
    ),
    click.option("--prompts", type=FILE, help="Also check this text: one prompt to a line, or a .jsonl file."),
    click.option("--thorough", is_flag=True, help="Send every probe through every layer."),
    click.option("--max-kl", type=float, help="The mean KL above which the artifact fails.  [default: 0.05]"),
    click.option("--strict", is_flag=True, help="Fail on any warning."),
    click.option("--junit", type=FILE, help="Also write the result as JUnit XML."),
    click.option("--summary", type=FILE, help="Also write the result as Markdown."),
    as_json,
)
converting = stacked(
    click.argument("model", default="."),
    click.option("-o", "--output", metavar="DIR", help="The artifact's folder.  [default: a new one in this folder]"),
    checking,
    click.option("--no-repair", "repair", flag_value=False, default=True, help="Do not repair what a check finds."),
    click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing."),
    click.option("--force", is_flag=True, help="Replace an earlier artifact at the output."),
)
DTYPE_HELP = "f32, f16 or bf16.  [default: as the layers are stored]"
LENGTH_HELP = "The longest sequence.  [default: the model's limit, up to 2048]"
neuron_shape = stacked(
    click.option("--tp", type=int, help="The tensor-parallel degree.  [default: 1]"),
    click.option("--amp", metavar="DTYPE", help=DTYPE_HELP),
    click.option("--n-positions", type=int, help=LENGTH_HELP),
    click.option("--batch-size", type=int, help="The batch size to build graphs for.  [default: 1]"),
)


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(llmconv.__version__, prog_name="llmconv")
def main() -> None:
    """Convert a Hugging Face causal language model for AWS Neuron or DeepSpeed, and publish it only if it computes
    what its source computes.

    \b
    Exit codes: 0 done, 1 the artifact differs, 2 bad usage or source,
    3 the target cannot compute this model, 4 a fault of the machine.
    """


@main.command()
@neuron_shape
@click.option("--keep-architecture", is_flag=True, help="Write GPT-J for GPTJForSampling, and not as GPT-NeoX.")
@click.option("--format", type=click.Choice(["split", "safetensors"]), default="split", show_default=True)
@click.option("--compile", is_flag=True, help="Compile with AWS's compiler, and keep the graphs in the artifact.")
@click.option("--instance", metavar="TYPE", help="Fit the degree and memory to an instance, such as inf2.24xlarge.")
@neuron_python
@converting
@reporting
def neuron(**arguments: Any) -> "llmconv.Report":
    """Convert MODEL, a folder or a Hub id, for AWS Neuron."""
    return llmconv.to_neuron(**arguments)


@main.command()
@click.option("--mp", type=int, default=1, show_default=True, help="The model-parallel degree.")
@click.option("--dtype", metavar="DTYPE", help=DTYPE_HELP)
@click.option("--max-tokens", type=int, help=LENGTH_HELP)
@converting
@reporting
def deepspeed(**arguments: Any) -> "llmconv.Report":
    """Convert MODEL, a folder or a Hub id, for DeepSpeed's inference kernels."""
    return llmconv.to_deepspeed(**arguments)


@main.command()
@click.argument("artifact")
@click.option("--source", metavar="MODEL", help="The model to compare with.  [default: the manifest's]")
@click.option("--record", is_flag=True, help="Write the result into the artifact, if its evidence is no weaker.")
@click.option("--html", type=FILE, help="Also write the result as an HTML page.")
@checking
@neuron_shape
@neuron_python
@reporting
def validate(**arguments: Any) -> "llmconv.Report":
    """Compare ARTIFACT with its source.

    It may be a Neuron folder that llmconv did not write: give --source, and --tp and --amp as you load it.
    """
    return llmconv.check(**arguments)


@main.command()
@click.argument("location", metavar="ARTIFACT_OR_URL")
@as_json
@reporting
def verify(location: str) -> "llmconv.Report":
    """Check an artifact's digests, and print its recorded verdict. No model is run."""
    from llmconv.release.verify import verify

    return verify(location)


@main.command()
@click.argument("artifact", type=click.Path(path_type=Path))
@click.argument("destination")
@click.option("--require", type=click.Choice(["emulator", "graph", "device"]), help="Refuse weaker evidence than this.")
@click.option("--public", is_flag=True, help="Make a new Hub repository public.")
@click.option("--force", is_flag=True, help="Replace an earlier artifact at the destination.")
@as_json
@reporting
def publish(**arguments: Any) -> "llmconv.Report":
    """Copy a validated ARTIFACT to a folder, a URL such as s3://, or hf://org/name."""
    from llmconv.release.publish import publish

    return publish(**arguments)


@main.command()
@click.argument("model", default=".")
@revision
@as_json
def inspect(model: str, revision: str | None, as_json: bool) -> None:
    """Say what MODEL is, and which targets, degrees and instances it fits."""
    from llmconv.cli import terminal
    from llmconv.pipeline.inspection import inspect_model

    emit(lambda: inspect_model(model, revision), as_json, terminal.show_inspection)


@main.command()
@click.argument("artifact", type=click.Path(path_type=Path))
@click.option("--prompt", required=True, metavar="TEXT")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=40, show_default=True)
@click.option(
    "--backend",
    type=click.Choice(["auto", "emulator", "deepspeed", "neuron"]),
    default="auto",
    help="auto uses the real runtime where this machine has it, and the emulator elsewhere.",
)
@neuron_python
def generate(artifact: Path, prompt: str, max_new_tokens: int, backend: Any, neuron_python: Path | None) -> None:
    """Continue a prompt greedily with ARTIFACT."""
    from llmconv.cli import terminal
    from llmconv.runtimes.completion import complete

    emit(lambda: complete(artifact, prompt, max_new_tokens, backend, neuron_python), False, terminal.show_completion)


@main.command()
@neuron_python
def doctor(neuron_python: Path | None) -> None:
    """Say which checks this machine can run, and how to get the rest."""
    from llmconv.cli import terminal
    from llmconv.pipeline.doctor import examine

    emit(lambda: examine(neuron_python), False, terminal.show_abilities)
