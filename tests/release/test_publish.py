import os
import shutil

import pytest

from llmconv.errors import ArtifactError, InputError
from llmconv.release.publish import publish
from tests.release import samples
from tests.release.samples import OPTIONS, WEIGHT

COMPILED = OPTIONS.model_copy(update={"compile": True})


@pytest.mark.parametrize(
    ("recorded", "require", "code"),
    [
        ({"verdict": "fail"}, None, "failed"),
        ({"verdict": "fail", "evidence": ["emulator", "device"]}, "device", "failed"),
        ({"verdict": "unchecked", "evidence": []}, None, "unchecked"),
        ({"evidence": []}, None, "weak-evidence"),
        ({}, "graph", "weak-evidence"),
        ({"evidence": ["emulator", "graph"]}, "device", "weak-evidence"),
        ({"evidence": ["emulator", "graph"], "options": COMPILED}, None, "weak-evidence"),
    ],
)
def test_refused(tmp_path, recorded, require, code):
    artifact = samples.artifact(tmp_path / "artifact", **recorded)
    with pytest.raises(ArtifactError) as raised:
        publish(artifact, str(tmp_path / "out"), require=require, force=True)
    assert raised.value.code == code
    assert (raised.value.report.verdict, raised.value.report.artifact) == ("fail", None)
    assert os.listdir(tmp_path) == ["artifact"]


@pytest.mark.parametrize(
    ("recorded", "require"),
    [
        ({}, None),
        ({"verdict": "warn"}, None),
        ({"evidence": ["emulator", "device"]}, "graph"),
        ({"evidence": ["emulator", "device"], "options": COMPILED}, None),
        ({"evidence": ["emulator", "graph"], "options": COMPILED}, "graph"),
    ],
)
def test_admitted(tmp_path, recorded, require):
    artifact = samples.artifact(tmp_path / "artifact", **recorded)
    assert not publish(artifact, str(tmp_path / "out"), require=require).up_to_date
    assert samples.contents(tmp_path / "out") == samples.contents(artifact)
    assert publish(artifact, f"file://{tmp_path}/out", require=require).up_to_date


def test_an_artifact_changed_since_its_verdict_is_refused(artifact, tmp_path):
    samples.flip(artifact / WEIGHT)
    with pytest.raises(ArtifactError, match=WEIGHT):
        publish(artifact, str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["artifact"]


def test_a_change_during_the_copy_is_seen_even_if_it_is_undone(artifact, tmp_path, monkeypatch):
    copy = shutil.copyfile

    def copy_while_changed(source, destination):
        before = source.stat()
        samples.flip(source)
        copy(source, destination)
        samples.flip(source)
        while source.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of file times is coarse
            source.touch()
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    monkeypatch.setattr(shutil, "copyfile", copy_while_changed)
    with pytest.raises(ArtifactError, match="changed during"):
        publish(artifact, str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["artifact"]


def test_another_artifact_is_replaced_only_with_force(artifact, tmp_path):
    out = samples.artifact(tmp_path / "out", seed=1, weights=5)
    with pytest.raises(InputError, match="--force"):
        publish(artifact, str(out))
    publish(artifact, str(out), force=True)
    assert samples.contents(out) == samples.contents(artifact)


@pytest.mark.parametrize("destination", ["artifact", "artifact/copy", ".", "", "nothing://bucket", "memory://"])
def test_a_bad_destination(artifact, destination, monkeypatch):
    monkeypatch.chdir(artifact.parent)
    before = samples.contents(artifact.parent)
    with pytest.raises(InputError):
        publish(artifact, destination, force=True)
    assert samples.contents(artifact.parent) == before


def test_public_is_not_silently_ignored(artifact, tmp_path):
    with pytest.raises(InputError, match="--public"):
        publish(artifact, str(tmp_path / "out"), public=True)
