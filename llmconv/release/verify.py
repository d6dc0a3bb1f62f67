"""Compare an artifact's files with its manifest, and apply the gates. No model is run."""

import os

from llmconv.errors import InputError, machine_faults
from llmconv.options import Level
from llmconv.paths import Where
from llmconv.release.gates import Gates
from llmconv.release.stored import StoredArtifact
from llmconv.release.stores import open_store
from llmconv.report import Finding, Report
from llmconv.verdict import failed


@machine_faults()
def verify(
    artifact: Where,
    *,
    require: Level | None = None,
    strict: bool = False,
    label: str | None = None,
    key: Where | None = None,
) -> Report:
    """The recorded report of the artifact in a folder or at a URL.

    Its verdict is `fail` if the files are not the ones that the verdict was given for, or if a gate does not hold.
    """
    gates = Gates.checked(require, strict, label, key)
    with open_store(os.fspath(artifact)) as store:
        try:
            found = StoredArtifact.read(store)
        except InputError as error:
            if error.code not in ("no-manifest", "bad-manifest"):
                raise
            return failed([Finding(code=error.code, severity="error", message=error.message, check="digests")])
        return gates.judge(found, found.digest_findings())
