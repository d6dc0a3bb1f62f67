"""The sentences and figures that the README, the HTML report and the CI reports share."""

import re

from llmconv.options import Level, Options
from llmconv.report import Report, SourceIdentity, Verdict

VERDICTS: dict[Verdict, str] = {
    "pass": "The artifact computes what its source computes, on every check that ran.",
    "warn": "No check failed, but read the warnings before you deploy.",
    "fail": "The artifact did not pass its checks. Do not deploy it.",
    "unchecked": "Nothing was run to compare the artifact with its source.",
    "error": "The run stopped before it reached a verdict.",
}

LEVELS: dict[Level, str] = {
    "emulator": "llmconv's PyTorch model of the runtime, run from the artifact's files.",
    "graph": "The Neuron library's own loader and graphs, interpreted on a CPU.",
    "device": "The real runtime, on its accelerator.",
}


def hardware(report: Report) -> str:
    if "device" not in report.evidence:
        return "Not run on an accelerator."
    return "Verified on hardware." if report.verdict in ("pass", "warn") else "Run on an accelerator."


def flags(options: Options) -> str:
    """The subcommand and flags that ask for these options."""
    if options.target == "deepspeed":
        return f"deepspeed --mp {options.degree} --dtype {options.dtype} --max-tokens {options.max_length}"
    words = [
        f"neuron --tp {options.degree} --amp {options.dtype} --n-positions {options.max_length}",
        f"--batch-size {options.batch_size}",
        "--keep-architecture" if options.keep_architecture else "",
        f"--format {options.format}" if options.format != "split" else "",
        "--compile" if options.compile else "",
        f"--instance {options.instance}" if options.instance else "",
    ]
    return " ".join(filter(None, words))


def model_name(source: SourceIdentity) -> str:
    """A Hub id whole, and a folder by its last part."""
    return source.location.rpartition("/")[2] if source.location.startswith("/") else source.location


def title(report: Report) -> str:
    if report.source is None or report.options is None:
        return "llmconv"
    return f"{model_name(report.source)} for {'AWS Neuron' if report.options.target == 'neuron' else 'DeepSpeed'}"


def figure(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.3g}")


def printable(text: object) -> str:
    """Spell out control characters, which XML forbids and which could hide or reorder the text around them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))
