"""Jobs for DeepSpeed. Importing this package sets it up for gloo on any CPU."""

import logging
import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # every ZeRO engine imports it, which takes seconds on each rank

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
deepspeed.get_accelerator()._communication_backend_name = "gloo"
# The shared-memory all-reduce is for inference, and would be compiled on first use.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
