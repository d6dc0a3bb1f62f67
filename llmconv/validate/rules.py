"""The rules that turn `Measures` into findings, for every target. The thresholds are in `verdict.py`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf

from llmconv.messages import format_figure
from llmconv.numerics import F16_MAX
from llmconv.options import Options
from llmconv.report import Check, Finding, LayerFigures, Place, Precision, PromptResult, PromptResults, Severity
from llmconv.validate import diagnosis
from llmconv.validate.distances import finite
from llmconv.validate.measures import LayerMeasures, Measures, StageComparison
from llmconv.validate.probes.prompts import Prompts
from llmconv.verdict import (
    BLUNT_THRESHOLD,
    HALF_RATIO_LIMIT,
    LEAST_THRESHOLD,
    MAX_APPROXIMATION_KL,
    MIN_HEADROOM,
    MOST_LOST,
    half_error_passes,
    headroom_severity,
    kl_limits,
)

MAX_DESCRIBED_FAILURES = 3  # stages or layers for each check; the rest are counted
LOW_PRECISION = ("precision-low", "precision-lost")
SAME_KL_FACTOR = 2.0  # two roundings of one model give mean KLs within about this factor of each other
SAMPLE_MARGIN = 1.5  # a sample whose fp16/bf16 error is within this factor of the limit is not trusted
MAX_DRIFT = 0.1  # from this relative error on, a failing KL is blamed on the layer where it first appears
LARGE_SCORE = 100.0  # from this size on, fp16 and bf16 round an attention score by more than 0.03
F16_KL_REDUCTION = 64  # fp16 has three more mantissa bits than bf16, which divides a KL by this factor
DTYPE_NAMES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}  # from the flag's value to the name in prose


def finding(code: str, severity: Severity, check: Check, message: str, place: Place | None = None) -> Finding:
    return Finding(code=code, severity=severity, message=message, check=check, place=place)


def judge(measures: Measures) -> list[Finding]:
    """Returns the findings of the fp32 parity, fp16/bf16 error and precision checks."""
    findings = [
        *_truncate_findings(list(_judge_parity(measures)), "fp32 parity check"),
        *_truncate_findings(list(_judge_half_error(measures)), "fp16/bf16 error check"),
        *_warn_half_not_measured(measures),
        *_judge_headroom(measures),
        *_judge_eager_overflow(measures),
        *_judge_approximation(measures),
        *_judge_end_to_end(measures),
    ]
    if any(map(blames_scores, findings)) and measures.can_centre_keys:
        message = (
            "Centering the keys (subtracting their mean) can shrink large attention scores without changing the "
            "model's output. A conversion tries this repair unless you pass --no-repair."
        )
        findings.append(Finding(code="repair-exists", severity="info", message=message))
    return findings


def only_precision_is_low(findings: list[Finding], options: Options) -> bool:
    """Returns whether the mean KL is past a limit in fp16 or bf16, and no other error explains that."""
    low = any(found.code in LOW_PRECISION for found in findings)
    others = any(found.severity == "error" and found.code not in LOW_PRECISION for found in findings)
    return options.dtype != "f32" and low and not others


def explain_quantization_loss(findings: list[Finding], options: Options, has_bug: bool) -> list[Finding]:
    """Returns a quantized artifact's findings, with its KL judged only if no earlier check has found a bug.

    KL alone cannot tell a bug from quantization loss: swapped scales give about the KL of correct FP8.
    """
    if has_bug:
        return [found for found in findings if found.code not in LOW_PRECISION]
    cause = (
        "Every weight is within half a step of the source, and every layer passes the fp32 parity check, so this is "
        f"rounding loss and not a bug. {_suggest_less_loss(options)}"
    )
    return [
        found.model_copy(update={"message": f"{found.message} {cause}"}) if found.code in LOW_PRECISION else found
        for found in findings
    ]


def _suggest_less_loss(options: Options) -> str:
    other_scheme = ", or use --quantize int8" if options.quantize == "fp8" else ""
    return f"To lose less, pass the layers that lose most to --keep-float{other_scheme}."


def fails_below(measures: Measures, index: int) -> bool:
    """Returns whether a layer below layer `index` fails the fp32 parity check or the fp16/bf16 error check."""
    below = replace(measures, layers={number: layer for number, layer in measures.layers.items() if number < index})
    return any(layer.failed for layer in below.layers.values()) or any(_judge_half_error(below))


def is_near_a_limit(measures: Measures, layer: LayerMeasures) -> bool:
    """Returns whether a layer that was checked on a sample of the tokens should be checked on all of them."""
    if layer.failed or _has_scores_near_mask_fill(measures, layer):
        return True
    if measures.options.dtype == "f32":
        return False
    if layer.half_ratio is None or not half_error_passes(SAMPLE_MARGIN * layer.half_ratio):
        return True
    headroom = measures.headroom(layer)
    return headroom is not None and headroom_severity(headroom) is not None


def needs_noise(measures: Measures) -> bool:
    """Returns whether the next layer's noise should be measured, which is slow.

    Noise matters only above the minimum threshold, which most models' errors never approach. Large attention scores are
    noisy, which may show only after a repair has changed how the artifact rounds them.
    """
    # `not error < limit` is also true for NaN.
    return has_large_scores(measures) or any(not stage.error < LEAST_THRESHOLD / 4 for stage in measures.stages())


def has_large_scores(measures: Measures) -> bool:
    """Returns whether fp16 and bf16 would round some layer's attention scores coarsely."""
    return any(layer.scores.peak > LARGE_SCORE for layer in measures.layers.values())


def blames_scores(found: Finding) -> bool:
    """Returns whether large attention scores could be the cause of a finding."""
    codes = ("scores-below-mask", "mask-headroom", "f16-overflow", "f16-headroom", "half-error")
    return found.code in codes and found.place is not None and found.place.stage == "attention"


def layer_figures(measures: Measures) -> list[LayerFigures]:
    """Returns each layer's figures for the report."""
    return [
        LayerFigures(
            layer=index,
            half_ratio=None if layer.half_ratio is None else finite(layer.half_ratio),
            headroom=measures.headroom(layer),
            peak_score=finite(layer.scores.peak) if layer.scores.measured else None,
        )
        for index, layer in measures.layers.items()
    ]


def judge_precision(
    precision: Precision,
    options: Options,
    runner: str,
    place: Place | None = None,
    transformers_kl: float | None = None,
) -> list[Finding]:
    """Returns a finding if the mean KL exceeds a limit. `runner` names what produced the logits."""
    kl, dtype = precision.mean_kl, DTYPE_NAMES[options.dtype]
    if kl is None:
        start = f", starting in {place}" if place else ""
        message = (
            f"In {dtype}, {runner} produced NaN or infinite values{start}. {_suggest_dtype(options, overflow=True)}"
        )
        return [finding("not-finite", "error", "precision", message.strip(), place)]
    exceeded = {severity: limit for severity, limit in kl_limits(options).items() if kl > limit}
    if not exceeded:
        return []
    measured = f"In {dtype}, the mean KL divergence between the source and {runner} is {format_figure(kl)}"
    explanation = _explain_loss(kl, transformers_kl, options)
    if "error" in exceeded:
        message = f"{measured}, above the limit of {format_figure(options.max_kl)} (--max-kl). {explanation}"
        return [finding("precision-lost", "error", "precision", message.strip())]
    message = (
        f"{measured}, above the warning level of {format_figure(exceeded['warning'])} but within the limit of "
        f"{format_figure(options.max_kl)} (--max-kl). {explanation}"
    )
    return [finding("precision-low", "warning", "precision", message.strip())]


def list_loose_thresholds(stages: Iterable[StageComparison]) -> Iterator[str]:
    """Yields a `not_checked` entry if some stage's fp32 parity threshold is too loose to catch small bugs."""
    if loose := [stage for stage in stages if stage.threshold > BLUNT_THRESHOLD]:
        yield (
            f"Small bugs in {loose[0].place}: the source's fp32 rounding noise is large there, so the fp32 parity "
            f"check allows a relative error of {format_figure(finite(loose[0].threshold))}."
        )


def _explain_loss(kl: float, transformers_kl: float | None, options: Options) -> str:
    """Returns whether the dtype explains a high mean KL, and what to try, as sentences for a message."""
    if options.quantize:
        return ""  # `explain_quantization_loss` adds the cause
    if transformers_kl is None:
        return _suggest_dtype(options, overflow=False)
    dtype = DTYPE_NAMES[options.dtype]
    baseline = f"running the source in {dtype} with transformers gives a mean KL of {format_figure(transformers_kl)}"
    if kl > SAME_KL_FACTOR * transformers_kl:
        return f"The dtype explains only part of this: {baseline}. {_suggest_dtype(options, overflow=False)}"
    wider = "f32" if options.dtype == "f16" else "f16 or f32"
    advice = f"For more precision, use {options.flag('dtype')} {wider}."
    return f"The dtype is the cause, not the conversion: {baseline}. {advice}"


def _suggest_dtype(options: Options, overflow: bool) -> str:
    """Returns a sentence that suggests a dtype with more range (for an overflow) or more precision."""
    flag = options.flag("dtype")
    choices = {"f16": "bf16", "bf16": "f32"} if overflow else {"f16": "f32", "bf16": "f16 or f32"}
    wider = choices.get(options.dtype)
    return f"If no other finding explains this, try {flag} {wider}." if wider else ""


def _truncate_findings(findings: list[Finding], check_name: str) -> list[Finding]:
    """Returns the first few findings, and one more finding that counts the rest."""
    rest = findings[MAX_DESCRIBED_FAILURES:]
    if not rest:
        return findings
    message = f"The {check_name} has further failures ({len(rest)} more), starting in {rest[0].place}."
    summary = rest[0].model_copy(update={"message": message})
    return [*findings[:MAX_DESCRIBED_FAILURES], summary]


def _judge_parity(measures: Measures) -> Iterator[Finding]:
    """Yields an error for each stage that fails the fp32 parity check."""
    for stage in measures.stages():
        if not stage.failed:
            continue
        message, code = diagnosis.describe(stage, measures.options.tp_size), "stage-differs"
        if stage.place.stage == "attention" and stage.place.layer is not None:
            hazard = diagnosis.describe_mask_failure(
                measures.layers[stage.place.layer].scores, measures.traits.mask_fill
            )
            if hazard:
                message, code = f"{message} {hazard}", "scores-below-mask"
        yield finding(code, "error", "logic", message, stage.place)


def _describe_peak(measures: Measures, layer: LayerMeasures) -> tuple[str, Place]:
    """Returns a phrase that names the layer's largest value, and the stage to report it in."""
    if measures.peak(layer) == layer.scores.peak:
        return f"attention scores reach {format_figure(layer.scores.peak)}", layer.attention.place
    return f"activations reach {format_figure(layer.peak)}", layer.mlp.place


def _judge_half_error(measures: Measures) -> Iterator[Finding]:
    """Yields an error for each layer that overflows fp16 or fails the fp16/bf16 error check."""
    options = measures.options
    for index, layer in measures.layers.items():
        headroom = measures.headroom(layer)
        if headroom is not None and headroom_severity(headroom) == "error":
            values, place = _describe_peak(measures, layer)
            message = (
                f"Layer {index} overflows fp16: its {values}, and the fp16 maximum is {F16_MAX:,.0f}. "
                f"{_suggest_dtype(options, overflow=True)}"
            )
            yield finding("f16-overflow", "error", "half-arithmetic", message, place)
        # A layer that is wrong in fp32 is wrong in fp16 and bf16 too, and has already been reported.
        elif layer.half_ratio is not None and not half_error_passes(layer.half_ratio) and not layer.failed:
            large = layer.scores.peak > LARGE_SCORE
            cause = f" Its attention scores reach {format_figure(layer.scores.peak)}." if large else ""
            message = (
                f"In {DTYPE_NAMES[options.dtype]}, layer {index}'s median rounding error is "
                f"{format_figure(finite(layer.half_ratio))} times that of the source's layer "
                "at the same dtype, and the "
                f"limit is {HALF_RATIO_LIMIT:g} times.{cause} {_suggest_dtype(options, overflow=False)}"
            )
            place = layer.attention.place if large else layer.mlp.place
            yield finding("half-error", "error", "half-arithmetic", message, place)


def _warn_half_not_measured(measures: Measures) -> Iterator[Finding]:
    options = measures.options
    unloadable = {place.layer for place, _ in measures.unloadable}  # these have an error that gives the real cause
    layers = [index for index, layer in measures.layers.items() if layer.half_ratio is None and index not in unloadable]
    if layers and options.dtype != "f32" and measures.compares_half_error:
        more = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
        message = (
            f"The fp16/bf16 error check was skipped for layer {layers[0]}{more}: in {DTYPE_NAMES[options.dtype]}, "
            f"the source's layer gives no finite result to compare with. {_suggest_dtype(options, overflow=True)}"
        )
        yield finding("half-not-measured", "warning", "half-arithmetic", message, Place(stage="mlp", layer=layers[0]))


def _judge_headroom(measures: Measures) -> Iterator[Finding]:
    """Yields warnings for values near the fp16 maximum, and for attention scores near the mask value."""
    if not measures.layers:
        return
    index, layer = max(measures.layers.items(), key=lambda item: measures.peak(item[1]))
    headroom = measures.headroom(layer)
    if headroom is not None and headroom_severity(headroom) == "warning":
        values, place = _describe_peak(measures, layer)
        message = (
            f"Layer {index}'s {values}, only {headroom:.1f} times below the fp16 maximum of {F16_MAX:,.0f}. "
            f"llmconv warns at less than {MIN_HEADROOM:g} times, because other inputs may overflow. "
            f"{_suggest_dtype(measures.options, overflow=True)}"
        )
        yield finding("f16-headroom", "warning", "precision", message, place)

    index, layer = min(measures.layers.items(), key=lambda item: item[1].scores.lowest_best)
    if _has_scores_near_mask_fill(measures, layer) and not layer.attention.failed:
        message = (
            f"In layer {index}, one token's highest attention score is "
            f"{format_figure(layer.scores.lowest_best)}, within a "
            f"factor of {MIN_HEADROOM:g} of {format_figure(measures.traits.mask_fill)}, the "
            "score that the runtime library "
            "gives to masked positions. Other inputs may score lower, and then attend to masked positions. "
            "Check your inputs with --prompts."
        )
        yield finding("mask-headroom", "warning", "precision", message, layer.attention.place)


def _judge_eager_overflow(measures: Measures) -> Iterator[Finding]:
    """Yields a warning if attention scores overflow fp16 only with eager attention.

    If they overflow with the default attention too, `_judge_half_error` reports them.
    """
    if not measures.has_eager_attention or measures.traits.half_scores:
        return
    for index, layer in measures.layers.items():
        if layer.scores.peak > F16_MAX:
            peak = max(each.scores.peak for each in measures.layers.values())
            message = (
                'With attn_implementation="eager", transformers returns NaN: unscaled attention scores exceed the '
                f"fp16 maximum of {F16_MAX:,.0f}, first in layer {index}, and reach {format_figure(peak)}. The default "
                "attention and fused kernels compute scores in fp32, so with them no change is needed. For eager "
                f"attention, use {measures.options.flag('dtype')} f32. bf16 avoids the overflow too, but "
                "may fail the precision check."
            )
            yield finding("f16-eager-overflow", "warning", "half-arithmetic", message, layer.attention.place)
            return


def _has_scores_near_mask_fill(measures: Measures, layer: LayerMeasures) -> bool:
    return layer.scores.lowest_best < measures.traits.mask_fill / MIN_HEADROOM


def _judge_end_to_end(measures: Measures) -> Iterator[Finding]:
    precision = measures.precision()
    if precision is None:
        return
    drifted = next((layer.mlp.place for layer in measures.layers.values() if layer.drift > MAX_DRIFT), None)
    for found in judge_precision(
        precision, measures.options, measures.runner, measures.first_non_finite, measures.transformers_kl
    ):
        if found.code == "precision-lost" and drifted:
            message = (
                f"{found.message} The hidden states first differ from the source by more than {MAX_DRIFT:.0%} "
                f"in {drifted}."
            )
            found = found.model_copy(update={"message": message, "place": drifted})
        yield found


def _judge_approximation(measures: Measures) -> Iterator[Finding]:
    substitution = measures.substitution
    if measures.approximation is None:
        return
    made = []
    if substitution.tanh_gelu:
        made.append("the tanh approximation of GELU instead of exact GELU")
    if substitution.exact_gelu:
        made.append("exact GELU instead of its tanh approximation")
    if substitution.eps is not None:
        made.append(f"a fixed norm epsilon of {format_figure(substitution.eps)} instead of the source's epsilon")
    kl = measures.approximation.mean_kl
    measured = f"The runtime library uses {' and '.join(made)}. In fp32, this costs a mean KL of {format_figure(kl)}"
    limit = format_figure(MAX_APPROXIMATION_KL)
    if kl is not None and kl <= MAX_APPROXIMATION_KL:
        yield finding("approximation", "info", "logic", f"{measured}, within the limit of {limit}.")
        return
    place = Place(stage="mlp" if substitution.eps is None else "attention", layer=0)
    advice = "Serve the model with transformers, or try another target that `llmconv inspect` lists for it."
    message = f"{measured}, above the limit of {limit}. {advice}"
    yield finding("approximation-too-costly", "error", "logic", message, place)


def prompt_results(prompts: Prompts, measured: dict[int, Precision]) -> PromptResults | None:
    """Returns each prompt's figures, worst first, or None if no prompt produced logits."""
    if not measured:
        return None
    results = [
        PromptResult(number=number, tokens=precision.tokens, mean_kl=precision.mean_kl, top1=precision.top1)
        for number, precision in measured.items()
    ]
    results.sort(key=lambda result: -_mean_kl_or_inf(result))
    return PromptResults(sha256=prompts.sha256, format=prompts.format, results=results)


def judge_prompts(
    prompts: PromptResults | None, options: Options, folder_advice: str | None = None
) -> Iterator[Finding]:
    """Yields a warning if a single prompt exceeds --max-kl. That limit is for the mean, so this is not an error."""
    if prompts and (over_limit := [result for result in prompts.results if _mean_kl_or_inf(result) > options.max_kl]):
        advice = _suggest_less_loss(options) if options.quantize else _suggest_dtype(options, overflow=False)
        message = (
            f"Prompt {over_limit[0].number} has a mean KL of {format_figure(over_limit[0].mean_kl)}, "
            f"above the limit of {format_figure(options.max_kl)} (--max-kl). "
            f"Prompts above the limit: {len(over_limit)} of {len(prompts.results)}. {folder_advice or advice}"
        )
        yield Finding(code="prompt-precision", severity="warning", message=message.strip(), check="precision")


def _mean_kl_or_inf(result: PromptResult) -> float:
    return inf if result.mean_kl is None else result.mean_kl


def judge_fine_tune(precision: Precision | None, options: Options, folder_advice: str | None = None) -> list[Finding]:
    """Returns a finding that compares the artifact's mean KL with the base model's mean KL.

    It is a warning if the artifact is not much closer to the fine-tuned model than the base model is.
    `folder_advice` is given for a folder that another tool quantized, where llmconv's flags would not help.
    """
    if precision is None or precision.mean_kl is None or not precision.base_kl:
        return []
    kl_ratio = precision.mean_kl / precision.base_kl
    dtype = "the quantized format" if folder_advice else options.quantize or DTYPE_NAMES[options.dtype]
    figures = (
        f"the mean KL from the fine-tuned model is {format_figure(precision.mean_kl)} for the artifact, and "
        f"{format_figure(precision.base_kl)} for the base model without the adapter"
    )
    if kl_ratio <= MOST_LOST:
        message = f"The fine-tune survives in {dtype}: {figures}."
    elif options.dtype == "f32" and not (options.quantize or folder_advice):
        message = (
            "The fp32 weights contain the whole fine-tune, but its effect is about as small as the runtime's "
            f"numerical error: {figures}."
        )
    else:
        advice = f"To keep the fine-tune, convert with {options.flag('dtype')} f32."
        if folder_advice:
            advice = folder_advice
        elif options.quantize:
            advice = f"{_suggest_less_loss(options)} To lose least, leave out --quantize."
        elif options.dtype == "bf16" and kl_ratio / F16_KL_REDUCTION <= MOST_LOST / 4:
            advice += f" {options.flag('dtype')} f16 should also keep it, if the model does not overflow in fp16."
        message = (
            f"Rounding to {dtype} has hidden much of the fine-tune: {figures}. llmconv warns when the first figure "
            f"exceeds {MOST_LOST:.0%} of the second. {advice} "
            "If the fine-tune affects only text from its domain, add such text to the check with --prompts."
        )
        return [Finding(code="fine-tune-lost", severity="warning", message=message, check="precision")]
    return [Finding(code="fine-tune-kept", severity="info", message=message, check="precision")]
