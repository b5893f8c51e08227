"""What Paddle's optimizers call the state that they keep for a parameter."""

from __future__ import annotations

import re
from typing import NamedTuple

from ckptlab.core.table import MASTER

MASTERS, SCHEDULER = "master_weights", "LR_Scheduler"  # keys of an optimizer's state dict
SLICED = "slice@"  # stage 3 puts it before the name of a parameter that it cuts
RENAMED = {"moment1": "exp_avg", "moment2": "exp_avg_sq", "moment2_max": "max_exp_avg_sq", "fp32_master": MASTER}
KEPT = ("velocity", "momentum", "moment", "inf_norm", "mean_square", "mean_grad", "ema")
ADADELTA = ("_avg_squared_grad", "_avg_squared_update")
COUNTERS = ("beta1_pow_acc", "beta2_pow_acc", "beta1_pow", "beta2_pow", "mu_product", "momentum_decay_pow")
STATE = re.compile(rf"(.+?)(?:_fp32_master_[0-9]+)?([._])({'|'.join((*RENAMED, *KEPT, *ADADELTA, *COUNTERS))})_[0-9]+")


class StateName(NamedTuple):
    parameter: str
    state: str
    dotted: bool  # as a distributed checkpoint spells it, after the model's own name for the parameter

    @property
    def is_counter(self) -> bool:
        """One number, which every parameter repeats."""
        return self.state in COUNTERS


def state_name(key: object) -> StateName | None:
    match = STATE.fullmatch(str(key))
    return match and StateName(match[1], RENAMED.get(match[3], match[3].lstrip("_")), match[2] == ".")


def is_optimizer_key(key: object) -> bool:
    """A model may have a buffer called `running_momentum_0`, but an internal name ends with a number."""
    name = state_name(key)
    return key in (MASTERS, SCHEDULER) or bool(name and re.search("_[0-9]+$", name.parameter))
