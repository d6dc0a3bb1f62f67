import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.release import samples

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
WORKFLOW = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/pipelines.md").read_text(), re.DOTALL)[1]


def lint(folder, workflow):
    for name in (".git", ".github/workflows", ".llmconv"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "action.yml", folder / ".llmconv")
    (folder / ".github/workflows/release.yml").write_text(workflow)
    return subprocess.run(["actionlint"], cwd=folder, capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_the_documented_workflow_passes_actionlint(tmp_path):
    result = lint(tmp_path, WORKFLOW)
    assert result.returncode == 0, result.stdout + result.stderr
    assert '"flags" is not defined in action' in lint(tmp_path, WORKFLOW.replace("options:", "flags:")).stdout


def test_no_input_is_pasted_into_a_script():
    assert [step["name"] for step in ACTION["runs"]["steps"] if "${{" in step["run"]] == []


def run_action(folder, **inputs):
    """Run the step as a runner would, and return its exit code and the action's outputs."""
    inputs = {name: spec.get("default") for name, spec in ACTION["inputs"].items()} | {"install": "false"} | inputs
    step = ACTION["runs"]["steps"][-1]
    env = {name: str(inputs[re.fullmatch(r"\${{ inputs\.(\w+) }}", value)[1]]) for name, value in step["env"].items()}
    env |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RUNNER_TEMP": str(folder),
        "GITHUB_OUTPUT": str(folder / "outputs"),
        "GITHUB_STEP_SUMMARY": str(folder / "summary"),
    }
    status = subprocess.call(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=os.environ | env)
    written = re.findall(r"(\w+)<<(\w+)\n(.*?)\n\2\n", (folder / "outputs").read_text(), re.DOTALL)
    values = {f"${{{{ steps.run.outputs.{name} }}}}": value for name, _, value in written}
    return status, {name: values.get(spec["value"]) for name, spec in ACTION["outputs"].items()}


def test_inputs_reach_llmconv_as_typed(artifact, tmp_path):
    destination = "-a b; $HOME"
    status, outputs = run_action(tmp_path, command="publish", path=artifact, destination=destination)
    assert (status, outputs["verdict"], outputs["artifact"]) == (0, "pass", destination)
    assert samples.contents(tmp_path / destination) == samples.contents(artifact)


def test_a_refusal_fails_the_step_and_still_sets_its_outputs(artifact, tmp_path):
    status, outputs = run_action(
        tmp_path, command="publish", path=artifact, destination="out", options="--require device"
    )
    assert (status, outputs["verdict"], outputs["artifact"]) == (1, "fail", "")
    assert "weak-evidence" in Path(outputs["json"]).read_text()


def test_a_conversion_writes_the_summary_and_the_junit_file(tmp_path):
    model = tiny.save(tmp_path / "model", "gpt2", num_hidden_layers=1)
    status, outputs = run_action(
        tmp_path, command="neuron", path=model, destination="out", options="--tp 2 --check none"
    )
    assert (status, outputs["verdict"], outputs["artifact"]) == (0, "unchecked", str(tmp_path / "out"))
    assert Path(outputs["report"]).is_file() and "<testsuite" in Path(outputs["junit"]).read_text()
    assert "--tp 2" in (tmp_path / "summary").read_text()
