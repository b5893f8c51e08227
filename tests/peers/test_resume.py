"""The real frameworks resume from what ckptlab wrote, and then hold the corpus's truth, bit for bit."""

import math
import re

import pytest
from cases import case, identical
from peers.batches import fixed_batch
from safetensors import safe_open

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

VOCABULARY = re.compile(r"(word_embeddings|lm_head|output_layer)\.weight\b")


def first(tensor, rows):
    return tensor if rows is None else tensor[:rows]


def assert_holds_the_truth(held, source, vocab=None, ignored=()):
    """Compare a rank's masters, working weights and moments with the case's. Rows from `vocab` on are padding."""
    weights = source.weights()
    rounded = {name: weight.to(held["working"][name].dtype) for name, weight in weights.items()}
    for kind, want in {"masters": weights, "working": rounded, "moments": source.moments()}.items():
        assert set(held[kind]) == set(want)
        rows = {key: vocab if VOCABULARY.search(str(key)) else None for key in want if key not in ignored}
        wrong = [key for key, n in rows.items() if not identical(first(held[kind][key], n), first(want[key], n))]
        assert not wrong, f"Wrong {kind}: {wrong}"


def zero(peer, source, out, dp, zero_stage=None):
    spec, config, step = source.facts["config"]["spec"], source.facts["config"]["deepspeed"], source.facts["step"]
    config["zero_optimization"]["stage"] = zero_stage or source.facts["zero_stage"]
    with safe_open(source.folder / "optimizer.safetensors", "pt") as file:
        adam_step = int(file.metadata()["adam_step"])
    for rank, held in enumerate(peer("on_deepspeed.zero.resume", out, spec, config, ranks=dp)):
        assert_holds_the_truth(held, source, ignored=held["buffers"] if rank else ())  # the truth has rank 0's buffers
        assert held["steps"] == {"engine": step, "adam": [adam_step]}
        assert held["settings"] == held["fresh_settings"]
        after = held["next"]
        assert after["steps"] == {"engine": step + 1, "adam": [adam_step + 1]}
        assert math.isfinite(after["loss"])
        assert all(after["masters"][name].isfinite().all() for name in held["trained"])
        assert not all(identical(after["masters"][name], held["masters"][name]) for name in held["trained"])


def deepspeed_3d(peer, source, out, **degrees):
    spec, config = source.facts["config"]["spec"] | degrees, source.facts["config"]["deepspeed"]
    del config["train_batch_size"]  # it follows from dp
    if not spec["zero"]:  # 0.20.3 cannot load a bf16 optimizer at stage 0; these settings select the same class
        config["zero_optimization"]["stage"], config["data_types"] = 1, {"grad_accum_dtype": "fp32"}
    (tokens, recorded), world, step = fixed_batch(source), spec["tp"] * spec["pp"] * spec["dp"], source.facts["step"]
    for held in peer("on_deepspeed.model_parallel.resume", out, spec, config, tokens.tolist(), ranks=world):
        assert_holds_the_truth(held, source, spec["vocab"])
        assert held["steps"] == {"engine": step, "adam": [step]}
        if not source.facts["truth"]["tp_drift"]:  # or the recorded loss mixes the ranks' unequal copies
            assert held["loss"] == pytest.approx(recorded, abs=1e-4, rel=0)
        assert math.isfinite(held["next"]["loss"])


def megatron(peer, source, out, tp, pp, dp, ep=1):
    assert ep == 1, "the job numbers experts as one rank holds them"
    config, (tokens, recorded) = source.facts["config"], fixed_batch(source)
    held = peer("on_megatron.checkpoints.resume", out, config, tokens.tolist(), tp, pp, ranks=tp * pp * dp)[0]
    if len(held["working"]["output_layer.weight"]) == config["padded_vocab_size"]:
        assert_holds_the_truth(held, source)
        assert held["loss"] == pytest.approx(recorded, abs=3e-3, rel=0)
    else:  # the padding takes part in the softmax, so the loss is another one
        assert_holds_the_truth(held, source, config["vocab_size"])


def fsdp(peer, source, out, dp):
    shapes = {name: weight.shape for name, weight in source.weights().items()}
    for held in peer("on_torch.fsdp.resume", out, shapes, ranks=dp):
        assert_holds_the_truth(held, source)
        assert held["steps"] == [source.facts["step"]]


# Who resumes, from which case, in which format, at which degrees.
RESUMES = [
    (zero, "ds-0.9-zero2-bf16-dp3", None, {"dp": 2, "zero_stage": 3}),
    (zero, "ds-0.16-zero3-bf16-dp4", None, {"dp": 5}),
    (zero, "ds-zero3-lora-dp3", None, {"dp": 2, "zero_stage": 2}),
    (zero, "ds-zero3-buffers-dp3", "universal", {"dp": 2, "zero_stage": 1}),
    (deepspeed_3d, "ds3d-llama-tp2-pp1-dp3-zero1", None, {"tp": 1, "pp": 2, "dp": 2}),
    (deepspeed_3d, "ds3d-llama-tp2-pp1-dp3-zero1", "universal", {"tp": 4, "dp": 1}),
    (deepspeed_3d, "ds3d-bloom-tp2-pp2-dp2-drift", None, {"tp": 1, "pp": 1, "dp": 3}),
    (deepspeed_3d, "ds3d-moe-ep2-dp4-zero2", None, {"ep": 1, "dp": 3}),
    (megatron, "megatron-dist-tp2-pp2-tied-distopt", "megatron-legacy", {"tp": 1, "pp": 2, "dp": 1}),
    (megatron, "megatron-dist-tp2-pp2-tied-distopt", "megatron-dist", {"tp": 2, "pp": 1, "dp": 1}),
    (megatron, "megatron-legacy-moe-ep2-distopt", "megatron-dist", {"tp": 1, "pp": 1, "dp": 3, "ep": 1}),
    (fsdp, "ds-0.16-zero3-bf16-dp4", "dcp", {"dp": 3}),
]
ONE_FOR_EACH_FRAMEWORK = list({row[0]: row for row in reversed(RESUMES)}.values())


def label(value):
    return getattr(value, "__name__", str(value))


def written(name, folder, format, degrees):
    return case(name).open().reshape(**degrees).write(folder / "out", format, progress=False, sync=False).path


@pytest.mark.parametrize(("resume", "name", "format", "degrees"), RESUMES, ids=label)
def test_a_reshaped_run_resumes(peer, tmp_path, resume, name, format, degrees):
    resume(peer, case(name), written(name, tmp_path, format, degrees), **degrees)


@pytest.mark.parametrize(("resume", "name", "format", "degrees"), ONE_FOR_EACH_FRAMEWORK, ids=label)
def test_an_output_with_one_wrong_bit_is_rejected(peer, tmp_path, resume, name, format, degrees):
    out, moments = written(name, tmp_path, format, degrees), case(name).moments()
    key = max(key for key in moments if not VOCABULARY.search(key[0]))
    value = moments[key].max().numpy().tobytes()
    (file,) = (path for path in out.rglob("*") if path.is_file() and value in path.read_bytes())
    file.write_bytes(file.read_bytes().replace(value, bytes([value[0] ^ 1]) + value[1:]))
    with pytest.raises(AssertionError, match=re.escape(f"Wrong moments: {[key]}")):
        resume(peer, case(name), out, **degrees)


def test_an_output_that_the_framework_cannot_load_is_rejected(peer, tmp_path):
    _, name, format, degrees = RESUMES[-1]
    out = written(name, tmp_path, format, degrees)
    max(out.glob("*.distcp")).unlink()
    with pytest.raises(pytest.fail.Exception, match="FileNotFoundError"):
        fsdp(peer, case(name), out, **degrees)
