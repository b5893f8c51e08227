import json
import subprocess
import sys

import pytest

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning, bundled
from ckptlab.analysis.zero_config import load_config, zero_settings

AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "fp16": {"enabled": "auto"},
    "optimizer": {"params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"params": {"total_num_steps": "auto", "warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
}


def explain(**section):
    return ckptlab.zero_config({"zero_optimization": section})


def row(config, setting):
    return tuple(config.table.set_index("setting").loc[setting, ["value", "default", "source"]])


def found(config):
    return [(one.severity, one.code, one.name) for one in config.check().itertuples()]


def test_values_and_their_sources():
    config = explain(stage=3, stage3_max_reuse_distance=1e6, cpu_offload=True, sub_group_size="auto")
    assert row(config, "stage") == (3, 0, "config")
    assert row(config, "max_reuse_distance") == (10**6, 10**9, "config, as stage3_max_reuse_distance")
    assert row(config, "overlap_comm") == (True, True, "follows the stage")
    assert row(config, "offload_optimizer.device") == ("cpu", "none", "config, as cpu_offload")
    assert row(config, "offload_optimizer.buffer_count") == (4, 4, "default")
    assert row(config, "offload_param") == (None, None, "default")
    assert row(config, "sub_group_size") == (10**9, 10**9, "auto, not filled")
    assert found(config) == [("warning", "deprecated", "cpu_offload"), ("info", "unfilled", "sub_group_size")]


def test_old_forms():
    settings = zero_settings({"zero_optimization": True, "allgather_size": 7})
    assert (settings["stage"], settings["allgather_bucket_size"], settings["overlap_comm"]) == (1, 7, False)
    old = {"stage": 3, "stage3_gather_fp16_weights_on_model_save": True, "mics_shard_size": 4}
    assert zero_settings({"zero_optimization": old})["gather_16bit_weights_on_model_save"] is True
    assert row(explain(**old), "mics_shard_size")[0] == 4
    assert ("warning", "dropped", "mics_shard_size") in found(explain(**old))


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"stage": 4}, "stage is 4. It must be a whole number from 0 to 3"),
        ({"stage": 2, "reduce_bucket_size": "5e8"}, "reduce_bucket_size is '5e8'.* without quotes"),
        ({"stage": 2, "overlap_comm": "sure"}, "overlap_comm is 'sure'. It must be true or false"),
        ({"stage": 3, "offload_param": {"device": "gpu"}}, "offload_param.device is 'gpu'"),
        ({"stage": 3, "offload_param": "cpu"}, "offload_param is 'cpu'"),
        ({"stage": 2, "offload_optimizer": {"ratio": 0.5}}, "needs stage 3"),
        ({"stage": 2, "cpu_offload": True, "offload_optimizer": {}}, "both set"),
        ({"stage": 3, "max_live_parameters": 1, "stage3_max_live_parameters": 1}, "one setting"),
        ({"stage": 3, "reflow": {}}, "reflow needs offload_optimizer.device"),
        ([2], "must be a section"),
    ],
)
def test_what_deepspeed_rejects(section, words):
    config = {"zero_optimization": section}
    findings = ckptlab.zero_config(config).check()
    assert findings[findings["severity"] == "error"]["message"].str.contains(words).tolist() == [True]
    with pytest.raises(CkptlabError, match=words):
        zero_settings(config)


def test_a_misspelt_key_gets_the_nearest():
    section = {"stage": 3, "overlap_com": True, "pin_memory": True, "offload_param": {"devise": "cpu"}}
    advice = [message.rpartition("mean ")[2] for message in explain(**section).check()["message"][:3]]
    assert advice == ["overlap_comm?", "offload_optimizer.pin_memory?", "offload_param.device?"]
    assert zero_settings({"zero_optimization": section})["stage"] == 3


@pytest.mark.parametrize("config", [{"stage": 3}, {"zero_optimisation": {"stage": 3}}])
def test_a_section_that_deepspeed_would_not_see(config):
    assert found(ckptlab.zero_config(config)) == [("warning", "misplaced", *config)]
    with pytest.warns(CkptlabWarning, match="ignores"):
        assert zero_settings(config)["stage"] == 0


def test_settings_that_do_nothing():
    config = explain(stage=2, offload_param={"device": "cpu"}, sub_group_size=1e9, reduce_bucket_size=5)
    assert found(config) == [("warning", "no-effect", "offload_param"), ("info", "no-effect", "sub_group_size")]


def test_auto_as_the_trainer_fills_it():
    trainer = {"world_size": 4, "gradient_accumulation_steps": 2, "max_steps": 95, "warmup_steps": 0.1, "fp16": True}
    config = ckptlab.zero_config(AUTO, model={"text_config": {"hidden_sizes": [8, 12]}}, trainer=trainer)
    assert config.to_dict() == {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "fp16": {"enabled": True},
        "optimizer": {"params": {"lr": 5e-5, "betas": [0.9, 0.999]}},
        "scheduler": {"params": {"total_num_steps": 95, "warmup_num_steps": 10}},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 144,
            "stage3_prefetch_bucket_size": 129,
            "stage3_param_persistence_threshold": 120,
        },
    }
    assert row(config, "prefetch_bucket_size") == (129, 5 * 10**7, "auto, from hidden_size")
    assert config.check().empty and AUTO["train_batch_size"] == "auto"
    assert zero_settings(load_config(config))["param_persistence_threshold"] == 120


def test_auto_as_modelscope_filled_it():
    metadata = ckptlab.open(bundled.samples()["modelscope-plug"]).metadata
    config = load_config(metadata["ds_config"])
    config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config["gradient_clipping"] = config["fp16"]["enabled"] = config["zero_optimization"]["reduce_bucket_size"] = "auto"
    config["scheduler"]["params"] |= {"warmup_min_lr": "auto", "warmup_max_lr": "auto"}
    filled = ckptlab.zero_config(config, {"hidden_size": 12}, metadata["configuration"])
    assert filled.to_dict() == metadata["ds_config"] and filled.check().empty


def test_modelscope_leaves_a_fraction_and_overrides_the_stage():
    trainer = {"train": {"hooks": [{"type": "DeepspeedHook", "zero_stage": 2}]}}
    config = ckptlab.zero_config(AUTO, {"hidden_size": 12}, trainer)
    assert row(config, "stage") == (2, 0, "the hook's zero_stage")
    assert found(config)[0] == ("error", "fraction", "prefetch_bucket_size")
    assert zero_settings(config.to_dict())["prefetch_bucket_size"] == 129


def test_conflicts_and_what_cannot_be_filled():
    config = {"gradient_clipping": 0.5, "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    assert found(ckptlab.zero_config(config, trainer={})) == [
        ("error", "conflict", "gradient_clipping"),
        ("warning", "unfilled", "reduce_bucket_size"),
    ]
    with pytest.raises(CkptlabError, match="max_grad_norm is 'high'"):
        ckptlab.zero_config(config, trainer={"max_grad_norm": "high"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, line_end):
    text = '// für später\n{\n  "zero_optimization": {  # two\n    stage: 2,\n "reduce_bucket_size": 5e3,\n  },\n}\n'
    (tmp_path / "ds.json").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert load_config(tmp_path / "ds.json") == {"zero_optimization": {"stage": 2, "reduce_bucket_size": 5000}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"zero_optimization": {"stage": 1, "stage": 2}}', "repeats the key 'stage'"),
        ('{\n"zero_optimization": {\n"stage" 2\n}}', "line 3, '\"stage\" 2'"),
        ('{"zero_optimization": {"stage": 2', "does not parse"),
        ("[1]", "does not hold a JSON object"),
        (" \n", "is empty"),
        ("```json\n{}\n```", "Markdown"),
        ("/* open", "parse|neither JSON"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(CkptlabError, match=rf"ds\.json .*({words})"):
        ckptlab.zero_config(tmp_path / "ds.json")


def test_what_is_no_config(tmp_path):
    for given, words in ((3, "not a config"), (tmp_path, "is a folder"), (tmp_path / "no.json", "does not exist")):
        with pytest.raises(CkptlabError, match=words):
            ckptlab.zero_config(given)


def test_from_a_checkpoint():
    config = ckptlab.open(bundled.samples()["deepspeed-zero3"]).zero_config()
    assert row(config, "param_persistence_threshold")[0] == 0
    with pytest.raises(CkptlabError, match="holds no DeepSpeed config"):
        ckptlab.open(bundled.samples()["hf-sharded"]).zero_config()


def test_text_stays_text():
    config = explain(**{"stage": 1, "<b>\x1b": 1})
    assert "\x1b" not in repr(config) and "&lt;b&gt;" in config._repr_html_()


def test_printing_needs_no_pandas():
    code = f"import ckptlab, sys; repr(ckptlab.zero_config({json.dumps(AUTO)})); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
