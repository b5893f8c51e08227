"""Seeded random configs, judged by the real DeepSpeedZeroConfig and filled by the real Trainer."""

import json
import random

import pytest

import ckptlab
from ckptlab.analysis.zero_config import zero_settings
from ckptlab.analysis.zero_config.resolving import Resolution
from ckptlab.analysis.zero_config.settings import REPLACEMENTS, SETTINGS

VALUES = [
    *(True, False, None, 0, 1, 2, 3, 4, -1, 0.0, 0.5, 1.0, 2.5, -0.5, 5e8, 10**12, 1e30, 10**30),
    *("auto", "true", "No", "on", "2", " 3 ", "2.0", "0.25", "1_000", "5e8", "", "cpu", "nvme", "none", "CPU"),
    *("step", "physical", "task", "/mnt", [], ["a", "b", "a"], [1], {}, {"device": "cpu"}),
]
DROPPED = {setting.name for setting in SETTINGS if setting.dropped}


def is_legal(setting, value):
    try:
        setting.kind(value)
    except ValueError:
        return False
    return True


def random_section(rng, settings):
    """Mostly legal, so that many configs get as far as the rules between settings."""
    section = {}
    for setting in rng.choices(settings, [5 if one.members else 1 for one in settings], k=rng.randint(0, 6)):
        value = rng.choice([one for one in VALUES if is_legal(setting, one)] if rng.random() < 0.9 else VALUES)
        if setting.members and rng.random() < 0.8:
            value = random_section(rng, setting.members)
        section[rng.choice(setting.spellings) + "s" * (rng.random() < 0.01)] = value
    return section


def configs():
    rng = random.Random(0)
    yield from ({"zero_optimization": value, "allgather_size": 9} for value in VALUES)
    for setting in SETTINGS:
        for value in VALUES:
            yield {"zero_optimization": {"stage": 3, setting.spellings[0]: value}}
            base = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
            yield from ({"zero_optimization": base | {setting.name: {one.name: value}}} for one in setting.members)
    for _ in range(5000):
        yield {"zero_optimization": {"stage": rng.randrange(4)} | random_section(rng, SETTINGS)}


def jobs():
    rng = random.Random(0)
    for _ in range(40):

        def pick(value):
            return "auto" if rng.random() < 0.8 else value

        sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        schedule = ("warmup_min_lr", "warmup_max_lr", "total_num_steps", "warmup_num_steps")
        config = {key: pick(2) for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")}
        config |= {
            "gradient_accumulation_steps": pick(1),
            "fp16": {"enabled": pick(True)},
            "bf16": {"enabled": pick(False)},
            "optimizer": {"params": {key: pick(0.1) for key in ("lr", "betas", "eps", "weight_decay")}},
            "scheduler": {"params": {key: pick(1) for key in schedule}},
            "zero_optimization": {"stage": rng.choice([2, 3])} | {key: pick(7) for key in sizes},
        }
        choices = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "learning_rate": 0.1}
        choices |= {"warmup_steps": rng.choice([5, 0.13]), "adam_beta2": 0.95, "bf16": True}
        trainer = {key: value for key, value in choices.items() if rng.random() < 0.5} | {"max_steps": 77}
        model = rng.choice([{"hidden_size": rng.randint(8, 99)}, {"hidden_sizes": [3, 41, 7]}])
        yield {"config": config, "model": model, "trainer": trainer}


@pytest.fixture(scope="module")
def judged(peer):
    cases = {"configs": list(configs()), "jobs": list(jobs())}
    (answers,) = peer("on_deepspeed.configs.answer", **cases)
    return {kind: list(zip(cases[kind], answers[kind], strict=True)) for kind in cases}


def test_acceptance_and_every_value(judged):
    differences, accepted = [], 0
    for config, theirs in judged["configs"]:
        findings = Resolution(config).findings
        refused = any(one.severity == "error" or (one.code == "dropped" and one.name in DROPPED) for one in findings)
        ours = None if refused else {key: value for key, value in zero_settings(config).items() if key not in DROPPED}
        if theirs:  # DeepSpeed keeps an old key that was not given
            theirs = {key: value for key, value in theirs.items() if key not in REPLACEMENTS}
            accepted += 1
        if json.dumps(ours, sort_keys=True) != json.dumps(theirs, sort_keys=True):
            keys = (
                ours
                and theirs
                and {key: (ours.get(key), theirs[key]) for key in theirs if ours.get(key) != theirs[key]}
            )
            differences.append((config, f"accepted by us {bool(ours)}, by DeepSpeed {bool(theirs)}", keys))
    assert not differences, "\n".join(map(str, [len(differences), *differences[:25]]))
    assert 0.25 < accepted / len(judged["configs"]) < 0.75


def test_auto_is_filled_as_the_trainer_fills_it(judged):
    for job, theirs in judged["jobs"]:
        ours = ckptlab.zero_config(job["config"], job["model"], job["trainer"] | {"world_size": 1})
        assert ours.to_dict() == theirs["config"]
        assert set(ours.check().query("code == 'conflict'")["name"]) == set(theirs["conflicts"])
