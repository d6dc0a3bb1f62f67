"""The result of each of the user's prompts. In the mean of all the probes, one bad prompt would be lost."""

from collections.abc import Iterator
from math import inf

from llmconv.options import Options
from llmconv.release.wording import figure
from llmconv.report import Finding, Precision, PromptResult, PromptResults
from llmconv.validate.prompts import Prompts


def prompt_results(prompts: Prompts, measured: dict[int, Precision]) -> PromptResults | None:
    """Worst first. None if there were no prompts, or they did not reach the head."""
    if not measured:
        return None
    results = [
        PromptResult(number=number, tokens=precision.tokens, mean_kl=precision.mean_kl, top1=precision.top1)
        for number, precision in measured.items()
    ]
    results.sort(key=lambda result: -_kl(result))
    return PromptResults(sha256=prompts.sha256, format=prompts.format, results=results)


def judge_prompts(prompts: PromptResults | None, options: Options) -> Iterator[Finding]:
    """A warning if any one prompt is past the budget, which is set for the mean over many."""
    if prompts and (past := [result for result in prompts.results if _kl(result) > options.max_kl]):
        message = (
            f"Prompt {past[0].number} has a mean KL of {figure(past[0].mean_kl)}, above the budget of "
            f"{figure(options.max_kl)}. Of your {len(prompts.results)} prompts, {len(past)} went past it."
        )
        yield Finding(code="prompt-precision", severity="warning", message=message, check="precision")


def _kl(result: PromptResult) -> float:
    return inf if result.mean_kl is None else result.mean_kl
