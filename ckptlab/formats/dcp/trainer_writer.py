"""Writing a step of Hugging Face's Trainer as it saves one under FSDP, with sharded state dicts."""

from __future__ import annotations

from collections.abc import Iterator

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import UNNAMED
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.common.side_files import TRAINER_STATE, is_trainer_step, trainer_files
from ckptlab.formats.dcp import writer as dcp
from ckptlab.formats.dcp.claims import TRAINER_MODEL, TRAINER_OPTIMIZER
from ckptlab.formats.dcp.conversion import model_and_optimizer, model_findings
from ckptlab.formats.dcp.framework_state import DcpOutput, DcpState
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.view.view import View

TRAINER_GROUPS = 2  # with weight decay, and without


def _has_this_layout(index: CheckpointIndex) -> bool:
    return isinstance(index.framework_state, DcpState) and f"{TRAINER_MODEL}/" in index.framework_state.parts


def problems(view: View, plan: ShardingPlan) -> Iterator[Finding]:
    index, groups = view.index, view.index.training.groups
    if not is_trainer_step(index):
        message = f"The source has no {TRAINER_STATE}, so it is not a step of the Trainer. Use format='dcp'."
        yield Finding("error", "not-a-trainer-step", message)
    elif not groups or "scheduler" not in index.metadata:
        lacking = "scheduler.pt" if groups else "optimizer state that can be read"
        message = (
            f"The source has no {lacking}, so the Trainer would start a new optimizer and schedule without a word."
        )
        yield Finding("error", "cannot-resume", f"{message} Use another step, or format='dcp'.")
    elif _has_this_layout(index):
        yield from dcp.problems(view, plan)
    elif "adapter_config" in index.metadata:
        message = "Under FSDP the Trainer loads an adapter by other names than these. Resume it the way it was trained."
        yield Finding("error", "adapter", message)
    elif UNNAMED in index.table.states:
        message = "Some optimizer state has no parameter's name, and FSDP loads by name."
        yield Finding("error", "unknown-order", f"{message} Give the hint 'optimizer_groups'.")
    else:
        yield from model_findings(index)
        if len(groups) != TRAINER_GROUPS:
            message = f"The source's optimizer has {plural(len(groups), 'group')}, and the Trainer builds two."
            yield Finding("warning", "groups", f"{message} Override its create_optimizer to build the source's.")


def files(view: View, plan: ShardingPlan) -> Iterator[OutputFile]:
    if _has_this_layout(view.index):
        yield from dcp.files(view, plan)
        return
    model, optimizer = model_and_optimizer(view.index)
    yield from trainer_files(view.index, plan)
    yield from dcp.laid_out(
        view, plan, DcpOutput({f"{TRAINER_MODEL}/": model, f"{TRAINER_OPTIMIZER}/": optimizer}, {}, [])
    )


WRITER = dcp.WRITER._replace(problems=problems, files=files)
