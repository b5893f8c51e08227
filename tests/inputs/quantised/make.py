"""Write the folders beside this file with the real libraries.

It needs torch, transformers 5.27.1, compressed-tensors 0.21.0, bitsandbytes 0.51.0, auto-gptq 0.7.1 and autoawq 0.2.9.
`make.py ordered` needs compressed-tensors 0.10.2 instead, as later versions have no `g_idx`.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
MODULE = "model.layers.0.mlp.down_proj"


def random(*shape):
    """Return values whose rows and columns differ in size, so that a neighbour's scale is a wrong scale."""
    return (torch.randn(shape) + 0.3) * 0.02 * 4 ** torch.rand(*shape[:-1], 1) * 4 ** torch.rand(shape[-1])


def write(folder, parts, truth, config, module=MODULE, name="weight"):
    (HERE / folder / "checkpoint").mkdir(parents=True, exist_ok=True)
    norm = {"model.norm.weight": torch.rand(8).bfloat16()}
    parts = {f"{module}.{key}": value.detach().contiguous().clone() for key, value in parts.items()}
    save_file(parts | norm, HERE / folder / "checkpoint/model.safetensors")
    save_file({f"{module}.{name}": truth.detach().contiguous()} | norm, HERE / folder / "truth.safetensors")
    whole = {"model_type": "tiny", "dtype": "bfloat16", "quantization_config": config}
    (HERE / folder / "checkpoint/config.json").write_text(json.dumps(whole) + "\n")


def fp8():
    from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, weight = FineGrainedFP8Config(), random(192, 136)
    padded = torch.nn.functional.pad(weight, (0, 120, 0, 64))  # the quantiser takes only whole blocks
    parts = Fp8Quantize(types.SimpleNamespace(quantization_config=config)).convert({"x.weight": padded})
    parts["x.weight"] = parts["x.weight"][:192, :136].contiguous()
    stored = {key.removeprefix("x."): value.clone() for key, value in parts.items()}
    truth = FP8BlockDequantizer(targets=["x"], dtype=torch.float32).process(parts)["x.weight"]
    write("fp8", stored, truth, config.to_dict())


def compressed(folder, format, shape, **settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weight, args = random(*shape), QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    rows, columns = args.block_structure or (1, args.group_size or shape[1])
    padded = torch.nn.functional.pad(weight, (0, -shape[1] % columns, 0, -shape[0] % rows))
    blocks = padded.unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
    ends = (weight.amin(), weight.amax()) if args.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    state, extra = {"weight": weight}, {}
    if format.startswith("nvfp4"):
        state["weight_global_scale"] = extra["global_scale"] = torch.tensor([100.0])
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(*ends, args, **extra)
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(state, scheme)
    truth = weight.bfloat16() if extra else compressor.decompress(dict(parts), scheme)["weight"]
    groups = {"group_0": scheme.model_dump(mode="json", exclude_none=True)}
    write(folder, parts, truth, {"quant_method": "compressed-tensors", "format": format, "config_groups": groups})


def ordered():
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.utils import calculate_qparams

    weight, groups = random(12, 64), (torch.randperm(64) // 16).int()
    args = QuantizationArgs(num_bits=4, strategy="group", group_size=16, actorder="group")
    blocks = weight[:, groups.argsort()].unflatten(1, (-1, 16))
    scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args)
    compressor = PackedQuantizationCompressor()
    parts = compressor.compress_weight(weight, scale, args, g_idx=groups) | {
        "weight_scale": scale,
        "weight_g_idx": groups,
    }
    described = {"group_0": {"targets": ["Linear"], "weights": args.model_dump(mode="json", exclude_none=True)}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": described}
    write("packed4-ordered", parts, compressor.decompress_weight(parts, args), config)


def mxfp4():
    """Random bytes are valid codes. The experts are square, so only their values show a missed transpose."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = torch.randint(256, (2, 64, 2, 16)).byte(), torch.randint(118, 126, (2, 64, 2)).byte()
    parts, truth = {"down_proj_blocks": blocks, "down_proj_scales": scales}, convert_moe_packed_tensors(blocks, scales)
    write("mxfp4", parts, truth, {"quant_method": "mxfp4"}, "model.layers.0.mlp.experts", "down_proj")


def bitsandbytes_4bit(folder, shape, **settings):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(random(*shape), **settings)
    parts = {"weight": codes} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    truth = dequantize_4bit(codes, state) + 0.0  # its FP4 kernel has a code for -0, where the saved table has 0
    write(folder, parts, truth, {"quant_method": "bitsandbytes", "load_in_4bit": True})


def bitsandbytes_int8():
    from bitsandbytes.nn import Linear8bitLt

    layer = Linear8bitLt(32, 8, bias=False, has_fp16_weights=False)
    weight = layer.weight.data.clone()
    parts = layer.to("cpu").state_dict()
    write("bitsandbytes-int8", parts, weight, {"quant_method": "bitsandbytes", "load_in_8bit": True})


def only_file(package, path):
    """Import one file of a package whose own imports need a GPU, or an older transformers."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    spec = importlib.util.spec_from_file_location("layer", folder / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def gptq_and_awq():
    layer, scales, zeros = torch.nn.Linear(64, 32, bias=False), torch.full((32, 2), 0.02), torch.full((32, 2), 8.0)
    gptq = only_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear(4, 32, 64, 32, False)
    gptq.pack(layer, scales, zeros, gptq.g_idx)
    write("gptq", gptq.state_dict(), layer.weight, {"quant_method": "gptq", "bits": 4, "group_size": 32})
    awq = only_file("awq", "modules/linear/gemm.py").WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T, zeros.T)
    write(
        "awq", awq.state_dict(), layer.weight, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    )


def main():
    fp8()
    groups = {"strategy": "group", "group_size": 16}
    compressed("int8-rows", "int-quantized", (12, 40), strategy="channel")
    compressed("int8-asymmetric", "int-quantized", (12, 48), symmetric=False, **groups)
    compressed("fp8-tensor", "float-quantized", (12, 40), type="float", strategy="tensor")
    compressed("fp8-blocks", "float-quantized", (20, 40), type="float", strategy="block", block_structure=[8, 16])
    compressed("packed4-asymmetric", "pack-quantized", (12, 80), num_bits=4, symmetric=False, **groups)
    compressed("packed4-rows", "pack-quantized", (12, 43), num_bits=4, strategy="channel")
    compressed("packed3-asymmetric", "pack-quantized", (35, 48), num_bits=3, symmetric=False, **groups)
    compressed("packed8", "pack-quantized", (12, 48), num_bits=8, **groups)
    micro = {
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "scale_dtype": torch.uint8,
        "zp_dtype": torch.uint8,
    }
    compressed("mxfp4-packed", "mxfp4-pack-quantized", (12, 96), num_bits=4, **micro)
    compressed("mxfp8", "mxfp8-quantized", (12, 96), num_bits=8, **micro)
    small = {"type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    compressed("nvfp4", "nvfp4-pack-quantized", (8, 32), num_bits=4, **small)
    mxfp4()
    bitsandbytes_4bit("nf4-nested", (170, 100), quant_type="nf4", compress_statistics=True)
    bitsandbytes_4bit("nf4-odd", (7, 33), quant_type="nf4")
    bitsandbytes_4bit("nf4-in-bf16", (40, 100), quant_type="nf4", blocksize=128, quant_storage=torch.bfloat16)
    bitsandbytes_4bit("fp4", (12, 40), quant_type="fp4")
    bitsandbytes_int8()
    gptq_and_awq()


if __name__ == "__main__":
    torch.manual_seed(0)
    ordered() if sys.argv[1:] == ["ordered"] else main()
