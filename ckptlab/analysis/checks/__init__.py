"""Whether a checkpoint is sound: from its headers, and on request from every byte. It needs only numpy."""

from __future__ import annotations

from ckptlab.analysis.checks.headers import changed_since_opening, header_findings, require_sound, with_all_faults
from ckptlab.analysis.checks.loadable import model_findings, tokenizer_findings
from ckptlab.analysis.checks.resuming import resume_findings
from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.engine.options import JobOptions

__all__ = ["changed_since_opening", "findings", "model_findings", "require_sound", "with_all_faults"]


def findings(index: CheckpointIndex, deep: bool, options: JobOptions) -> list[Finding]:
    """Return every finding of a quick or a deep check, with those of one code together."""
    found = [*header_findings(index), *model_findings(index), *tokenizer_findings(index, deep), *resume_findings(index)]
    if deep:
        from ckptlab.analysis.checks.deep import deep_findings  # which no other command should wait for

        found += deep_findings(index, options)
    return sorted(dict.fromkeys(found), key=lambda finding: finding.code)
