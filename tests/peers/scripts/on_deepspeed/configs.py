"""Ask DeepSpeed what it makes of ZeRO configs, and the Trainer how it fills "auto"."""

import json
from types import SimpleNamespace

from deepspeed.runtime.zero.config import get_zero_config
from pydantic import BaseModel
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig


def values(model):
    fields = {name: value for name, value in vars(model).items() if name in type(model).model_fields}
    return {name: values(value) if isinstance(value, BaseModel) else value for name, value in fields.items()}


def resolved(config):
    """Return the value of every setting, or None if DeepSpeed refuses the config."""
    try:
        return values(get_zero_config(config))
    except (AssertionError, TypeError, ValueError):
        return None


def filled(config, model, trainer):
    args = TrainingArguments(use_cpu=True, **trainer)
    theirs = HfTrainerDeepSpeedConfig(config)
    theirs.trainer_config_process(args)
    try:
        theirs.trainer_config_finalize(args, SimpleNamespace(config=SimpleNamespace(**model)), args.max_steps)
    except ValueError:
        assert theirs.mismatches
    return {"config": theirs.config, "conflicts": [line.split()[2].partition("=")[0] for line in theirs.mismatches]}


def answer(configs, jobs):
    answers = {"configs": [resolved(config) for config in configs], "jobs": [filled(**job) for job in jobs]}
    return json.loads(json.dumps(answers, default=str))  # plain values in place of enums, paths and tuples
