"""A stage that does not load always leaves an error."""

from types import SimpleNamespace

import pytest

from llmconv import ArtifactError, Finding, Place
from llmconv.validate.emulated.comparison import LayerwiseComparison
from llmconv.validate.measures import CheckResults
from llmconv.validate.validator import _report_unloadable_stages
from tests.converting import codes

HEAD, EMBEDDING, MLP = Place(stage="head"), Place(stage="embedding"), Place(stage="mlp", layer=1)


@pytest.mark.parametrize(
    ("unloadable", "severity", "place", "is_reported"),
    [
        (HEAD, "error", HEAD, False),
        (HEAD, "error", EMBEDDING, True),
        (HEAD, "warning", HEAD, True),
        (Place(stage="attention", layer=1), "error", MLP, False),
        (Place(stage="attention", layer=1), "warning", MLP, True),
    ],
)
def test_only_an_error_at_the_same_place_explains_it(unloadable, severity, place, is_reported):
    results = CheckResults(findings=[Finding(code="other", severity=severity, message="", place=place)])
    measures = SimpleNamespace(unloadable=[(unloadable, ArtifactError("missing-tensor", ""))])
    _report_unloadable_stages(measures, results)
    assert results.has_error and any(finding.code == "missing-tensor" for finding in results.findings) == is_reported


def test_a_layer_that_fails_to_load_midway_is_not_blamed_on_the_source(tiny_source, convert, monkeypatch):
    def fail(*_):
        raise ArtifactError("missing-tensor", "An expert is missing.")

    monkeypatch.setattr(LayerwiseComparison, "_run_artifact_layer", fail)
    report = convert(tiny_source("mixtral", vocab_size=72), "nxd", 2, "bf16", 32)
    assert "missing-tensor" in codes(report, "error") and "half-not-measured" not in codes(report)
