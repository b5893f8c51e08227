"""Every setting of `zero_optimization`, as of DeepSpeed 0.20.3."""

from __future__ import annotations

from typing import Any, NamedTuple

from ckptlab.analysis.zero_config.kinds import (
    AUTO,
    Kind,
    flag,
    interval,
    mapping,
    mapping_or_empty,
    names,
    one_of,
    optional,
    path,
    share,
    whole,
)

RELEASE = "DeepSpeed 0.20.3"
SECTION = "zero_optimization"
ANY, SHARDED, FLAT, THIRD, NEVER = (0, 1, 2, 3), (1, 2, 3), (1, 2), (3,), ()


class Setting(NamedTuple):
    name: str
    kind: Kind
    default: Any
    stages: tuple[int, ...]  # at which it has an effect
    meaning: str
    members: tuple[Setting, ...] = ()  # of a section
    prefixed: bool = False  # also spelt `stage3_<name>`
    dropped: bool = False  # read as 0.16 read it

    @property
    def spellings(self) -> tuple[str, ...]:
        return (f"stage3_{self.name}", self.name) if self.prefixed else (self.name,)


def _stage3(name: str, kind: Kind, default: Any, meaning: str) -> Setting:
    return Setting(name, kind, default, THIRD, meaning, prefixed=True)


def _member(name: str, kind: Kind, default: Any, meaning: str) -> Setting:
    return Setting(name, kind, default, ANY, meaning)


COUNT, POSITIVE, SWITCH, BLOCK = whole(0), whole(1), optional(flag), optional(mapping)
DEVICE, CORE = one_of("none", "cpu", "nvme"), one_of("logical", "physical")
NVME_PATH = _member("nvme_path", optional(path), None, "The folder on the NVMe drive.")
PIN_MEMORY = _member("pin_memory", flag, True, "Lock the host's buffers in RAM, so that copies overlap with compute.")
MOE_BLOCKS = [
    "transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock",
    "transformers.models.qwen2_moe.modeling_qwen2_moe.Qwen2MoeSparseMoeBlock",
    "transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock",
]

OFFLOAD_PARAM = (
    _member("device", DEVICE, "none", "Where weights wait between uses."),
    NVME_PATH,
    _member("buffer_count", COUNT, 5, "How many staging buffers serve the NVMe drive."),
    _member("buffer_size", COUNT, 10**8, "Elements in each staging buffer."),
    _member("max_in_cpu", COUNT, 10**9, "Elements that stay in RAM when the rest are on NVMe."),
    PIN_MEMORY,
)
OFFLOAD_OPTIMIZER = (
    _member("device", DEVICE, "none", "Where masters and moments live. The CPU does the update either way."),
    NVME_PATH,
    _member("buffer_count", COUNT, 4, "How many staging buffers serve the NVMe drive; Adam needs four."),
    PIN_MEMORY,
    _member("pipeline_read", flag, False, "Load the next sub-group from NVMe during this one's update."),
    _member("pipeline_write", flag, False, "Store the last sub-group to NVMe during this one's update."),
    _member("fast_init", flag, False, "Take a quicker way to create the state on NVMe."),
    _member("ratio", share(), 1.0, "The share of the state that leaves the GPU. Under 1 needs stage 3."),
    Setting("super_offload", flag, False, THIRD, "Use the offload path made for CPU-GPU superchips."),
    Setting("cpuadam_cores_perc", share(), 0.8, THIRD, "The share of cores that super_offload gives to Adam."),
)
ZENFLOW = (
    _member("topk_ratio", share(ends=False), 0.1, "The share of gradient columns that are applied at once."),
    _member("select_strategy", one_of(AUTO, "step", "epoch"), AUTO, "The unit of select_interval."),
    _member("select_interval", interval(), AUTO, "How often those columns are chosen again."),
    _member("update_interval", interval(1), AUTO, "Steps between updates of the other columns."),
    _member("overlap_step", flag, False, "Let the CPU's update run beside the next passes."),
    _member("offload", flag, False, "Keep the chosen columns' state on the host too."),
    _member("auto_ratio", share(), 0.99, "The threshold from which an automatic update_interval is found."),
    _member("full_warm_up_rounds", whole(), 0, "Steps at the start that update every column."),
    _member("pt_reserved_cores_perc", share(), 0.5, "The share of cores left to torch."),
    _member("steps_per_epoch", optional(whole()), None, "DeepSpeed fills this in as it runs."),
)
REFLOW = (
    _member("num_threads", optional(POSITIVE), None, "Threads for the update; all of the rank's cores if unset."),
    _member("enable_cpu_affinity", flag, False, "Hold the main process to its NUMA node."),
    _member("main_thread_cores", POSITIVE, 3, "Cores that the workers leave to the main thread."),
    _member("main_thread_core_type", CORE, "logical", "How main_thread_cores are counted."),
    _member("pin_main_thread", flag, True, "Hold the main thread to its cores."),
    _member("worker_core_type", CORE, "logical", "Whether workers use every hardware thread, or one a core."),
    _member("bucketwise_worker_affinity", one_of("task", "thread"), "thread", "What a set of cores is bound to."),
    _member("bucketwise_cores_per_worker", optional(POSITIVE), None, "Cores for each worker; one has all if unset."),
    _member("h2d_chunk_size_mib", POSITIVE, 16, "The largest copy of new weights to the GPU, in MiB."),
    _member("state_update_cores", optional(POSITIVE), None, "Cores that write state back during forward."),
    _member("state_update_backward_cores", optional(POSITIVE), None, "Cores that write state back during backward."),
)
LEAF_MODULE = (
    _member("classes", names, MOE_BLOCKS, "Such modules, by class."),
    _member("names", names, [], "Such modules, by full name."),
    _member("name_suffixes", names, [], "Such modules, by how their names end."),
)

SETTINGS = (
    Setting("stage", whole(0, 3), 0, ANY, "What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 all."),
    # Gradients
    Setting("overlap_comm", SWITCH, None, SHARDED, "Reduce gradients while backward still runs."),
    Setting("contiguous_gradients", flag, True, SHARDED, "Collect gradients in one buffer, against fragmentation."),
    Setting("reduce_scatter", flag, True, SHARDED, "Leave each slice of the mean gradient with its owner alone."),
    Setting("reduce_bucket_size", POSITIVE, 5 * 10**8, SHARDED, "Gradient elements that one call reduces at most."),
    Setting("use_multi_rank_bucket_allreduce", flag, True, FLAT, "All-reduce a bucket, in place of a reduce per rank."),
    Setting("round_robin_gradients", flag, False, FLAT, "Deal parameters out in turn, to spread copies to the host."),
    Setting("ignore_unused_parameters", flag, True, FLAT, "Carry on when a parameter gets no gradient."),
    Setting("compute_grad_norm", flag, True, FLAT, "Find the global gradient norm, which clipping needs."),
    # Weights at stages 1 and 2
    Setting("allgather_partitions", flag, True, NEVER, "Once chose all-gather over broadcasts for new weights."),
    Setting("allgather_bucket_size", COUNT, 5 * 10**8, FLAT, "Updated elements that one call gathers at most."),
    Setting("parameter_alignment", flag, False, FLAT, "Start each parameter on a multiple of 16 bytes."),
    # Weights at stage 3
    _stage3("prefetch_bucket_size", COUNT, 5 * 10**7, "Elements gathered before they are needed."),
    _stage3("param_persistence_threshold", COUNT, 10**5, "A parameter of up to this many elements stays whole."),
    _stage3("model_persistence_threshold", COUNT, 2**63 - 1, "The most elements that stay whole in that way."),
    _stage3("max_live_parameters", COUNT, 10**9, "Prefetching pauses once this many elements are gathered."),
    _stage3("max_reuse_distance", COUNT, 10**9, "A weight that is needed again within this many elements is kept."),
    _stage3("module_granularity_threshold", whole(), 0, "Modules with fewer elements per part are gathered as one."),
    _stage3("use_all_reduce_for_fetch_params", flag, False, "Assemble weights by all-reduce, not all-gather."),
    _stage3("allgather_sequential", flag, False, "Gather one parameter a call, which needs no joint buffer."),
    Setting("leaf_module", mapping_or_empty, {}, THIRD, "Modules gathered with their children at once.", LEAF_MODULE),
    Setting("sub_group_size", COUNT, 10**9, THIRD, "Elements that the optimizer updates at a time."),
    Setting("memory_efficient_linear", flag, True, THIRD, "Use a linear layer that lets go of its gathered weight."),
    Setting("override_module_apply", flag, True, THIRD, "Make Module.apply see whole weights, for initialisation."),
    # Offload
    Setting("offload_param", BLOCK, None, THIRD, "Move weights off the GPU.", OFFLOAD_PARAM),
    Setting("offload_optimizer", BLOCK, None, SHARDED, "Move optimizer state off the GPU.", OFFLOAD_OPTIMIZER),
    Setting("retain_gpu_grad_partition_until_step", flag, False, (2,), "Under offload, keep fp32 gradients on GPU."),
    Setting("save_muon_momentum_buffer_in_memory", flag, False, THIRD, "Keep Muon's momentum off the NVMe drive."),
    Setting("zenflow", BLOCK, None, SHARDED, "Apply the largest gradients at once, and the rest later.", ZENFLOW),
    Setting("reflow", BLOCK, None, THIRD, "Run the CPU's update bucket by bucket, during backward.", REFLOW),
    # ZeRO++ and MiCS
    Setting("zero_hpz_partition_size", COUNT, 1, THIRD, "Ranks that share a second copy of weights, for backward."),
    Setting("zero_quantized_weights", flag, False, THIRD, "Gather weights as 8-bit numbers."),
    Setting("zero_quantized_nontrainable_weights", flag, False, THIRD, "Hold frozen weights as 8-bit numbers."),
    Setting("zero_quantized_gradients", flag, False, THIRD, "Exchange gradients as 4-bit numbers, by all-to-all."),
    Setting("zeropp_loco_param", BLOCK, None, THIRD, "Feed quantised gradients' error back in.", dropped=True),
    Setting("mics_shard_size", whole(), -1, THIRD, "Shard within groups of this many ranks.", dropped=True),
    Setting("mics_hierarchical_params_gather", flag, False, THIRD, "Gather across nodes, then within.", dropped=True),
    # Checkpoints and diagnosis
    _stage3("gather_16bit_weights_on_model_save", flag, False, "Let save_16bit_model write whole weights."),
    Setting("elastic_checkpoint", flag, False, FLAT, "Save in the old form that loads on another number of ranks."),
    Setting("pipeline_loading_checkpoint", flag, False, THIRD, "Let a node's ranks load one after another."),
    Setting("log_trace_cache_warnings", flag, False, THIRD, "Log it when modules run in an unexpected order."),
    Setting("enable_sanity_checks", flag, False, THIRD, "Check, slowly, that ranks agree on what they exchange."),
    # Deprecated
    Setting("cpu_offload", SWITCH, None, ANY, "The old way to set offload_optimizer.device to cpu."),
    Setting("cpu_offload_param", SWITCH, None, ANY, "The old way to set offload_param.device to cpu."),
    Setting("cpu_offload_use_pin_memory", SWITCH, None, NEVER, "Gave way to pin_memory in the offload sections."),
    Setting("stage3_gather_fp16_weights_on_model_save", flag, False, ANY, "The old name of the 16-bit setting."),
    Setting("load_from_fp32_weights", flag, True, NEVER, "Once chose whether a load restores the masters."),
    Setting("legacy_stage1", flag, False, SHARDED, "Asks for the first stage 1, which is gone: true stops a run."),
)
REPLACEMENTS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "stage3_gather_fp16_weights_on_model_save": "gather_16bit_weights_on_model_save",
}
