"""Combining models. Each method has a file, and `combination.py` applies one to every tensor."""

from ckptlab.basics.options import Option, one_of
from ckptlab.transforms.combine.dare_linear import DareLinear
from ckptlab.transforms.combine.dare_ties import DareTies
from ckptlab.transforms.combine.linear import Linear
from ckptlab.transforms.combine.method import SETTINGS, Method
from ckptlab.transforms.combine.slerp import Slerp
from ckptlab.transforms.combine.task_arithmetic import TaskArithmetic
from ckptlab.transforms.combine.ties import Ties

METHODS: dict[str, type[Method]] = {
    one.name: one for one in (Linear, Slerp, TaskArithmetic, Ties, DareLinear, DareTies)
}
OPTIONS = (Option("method", one_of(*METHODS), "How the models are combined.", "linear"), *SETTINGS)
