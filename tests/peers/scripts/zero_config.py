"""DeepSpeed's verdict on each config, and the Trainer's filling of each "auto" job: CASES.json VERDICTS.json."""

import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

from deepspeed.runtime.zero.config import get_zero_config
from pydantic import BaseModel
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

logging.disable(logging.CRITICAL)


def values(model):
    fields = {name: value for name, value in vars(model).items() if name in type(model).model_fields}
    return {name: values(value) if isinstance(value, BaseModel) else value for name, value in fields.items()}


def verdict(config):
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


cases = json.loads(Path(sys.argv[1]).read_text())
answers = {"configs": list(map(verdict, cases["configs"])), "jobs": [filled(**job) for job in cases["jobs"]]}
Path(sys.argv[2]).write_text(json.dumps(answers, default=str))
