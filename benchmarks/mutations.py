"""How many mistakes in policies and rewrites get past the verdict: python -m benchmarks.verdict mutations"""

from collections import Counter

from tests import mutations


def mutated(scratch, count=None):
    """Tries each mutation on each conversion, or until `count` have changed the function."""
    conversions, names = mutations.conversions(scratch), list(mutations.MUTATIONS)
    totals, tried = Counter(), []
    # In each round every conversion takes another mutation, so that a short run covers them all evenly.
    for turn in range(len(names)):
        for number, conversion in enumerate(conversions):
            name = names[(number + turn) % len(names)]
            outcome = conversion.outcome(name)
            totals[outcome] += 1
            if outcome in ("caught", "missed"):
                tried.append((name, conversion.family, conversion.target))
            if outcome == "missed":
                print(f"Missed: {name}, in {conversion}", flush=True)
        if count and len(tried) >= count:
            break
    kinds, families, targets = map(set, zip(*tried, strict=True))
    print(
        f"Mutations of policies and rewrites: {totals['missed']} passed, of {len(tried)} that "
        f"changed the function ({len(kinds)} kinds, {len(families)} families, {len(targets)} targets). "
        f"{totals['refused']} more were refused before any check."
    )
