"""The commands that verify and publish an artifact. They run no model."""

from pathlib import Path
from typing import Any

import click

from llmconv.cli.flags import as_json
from llmconv.cli.outcome import reporting
from llmconv.report import Report


@click.command()
@click.argument("location", metavar="ARTIFACT_OR_URL")
@as_json
@reporting
def verify(location: str) -> Report:
    """Check an artifact's digests, and print its recorded verdict. No model is run."""
    from llmconv.release.verify import verify

    return verify(location)


@click.command()
@click.argument("artifact", type=click.Path(path_type=Path))
@click.argument("destination")
@click.option("--require", type=click.Choice(["emulator", "graph", "device"]), help="Refuse weaker evidence than this.")
@click.option("--public", is_flag=True, help="Make a new Hub repository public.")
@click.option("--force", is_flag=True, help="Replace an earlier artifact at the destination.")
@as_json
@reporting
def publish(**arguments: Any) -> Report:
    """Copy a validated ARTIFACT to a folder, a URL such as s3://, or hf://org/name."""
    from llmconv.release.publish import publish

    return publish(**arguments)
