"""Record tiny checkpoints that each format's own library packs, and the logits of what it unpacks again.

Install torch, compressed-tensors (0.20.0 made these), gptqmodel (7.7.0) and autoawq (0.2.7), then run
`python -m tests.record_quantised [NAME ...]`. Scales are widened to float32 before they multiply.
"""

import importlib.util
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.record_families import BASE, EAGER, EXPERTS, GRANITE, QWEN3_5, STRIDE, random_model
from tests.record_reference import REFERENCE, SHARED, VOCABULARY

SIZES = {"hidden_size": 32, "intermediate_size": 64}
MOE = BASE | SIZES | EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}
GRANITE4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 64}


def grid(weight, bits, group, is_symmetric):
    """Scales and unsigned zero points. Some zero points are 0, which version 1 of GPTQ wraps."""
    groups = weight.reshape(len(weight), -1, group if group > 0 else weight.shape[1])
    scales = (groups.abs().amax(-1) * 2 / (2**bits - 2)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1))
    if not is_symmetric:
        zeros += torch.randint(-2, 3, zeros.shape)
        zeros[1, 0], zeros[2, 0] = 0, 15
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.copy_(((codes - zeros[..., None]) * scales[..., None]).reshape(weight.shape))
    return layer, scales, zeros


def gptq(**stated):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils import model as versions

    config = QuantizeConfig(desc_act=False, offload_to_disk=False, **stated)

    def pack(module, weight):
        if config.dynamic_get(module) is False:
            return None
        keys = "bits", "group_size", "sym"
        bits, group, is_symmetric = (config.dynamic_get(module, x, getattr(config, x)) for x in keys)
        packed = TorchLinear(bits, group, is_symmetric, False, weight.shape[1], len(weight))
        packed.pack_original(*grid(weight, bits, group, is_symmetric), packed.g_idx)
        if is_old := config.format == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(packed, config)
        stored = {key: getattr(packed, key).clone() for key in ("qweight", "qzeros", "scales", "g_idx")}
        if is_old:
            versions.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
        packed.scales = packed.scales.float()
        return stored, super(TorchLinear, packed).dequantize_weight().T

    return {key: x for key, x in config.to_dict().items() if key != "meta"}, pack


def awq():
    # Its packing alone: the rest of it needs an older transformers.
    root = Path(importlib.util.find_spec("awq").origin).parent
    for package in "awq", "awq.modules", "awq.modules.linear", "awq.utils":
        sys.modules[package] = type(sys)(package)
        sys.modules[package].__path__ = [str(root.parent.joinpath(*package.split(".")))]
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    def pack(module, weight):
        layer, scales, zeros = grid(weight, 4, 16, False)
        packed = WQLinear_GEMM.from_linear(layer, 4, 16, scales=scales.T, zeros=zeros.T)
        wide = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 16)
        return packed.state_dict(), wide.T

    return {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm", "zero_point": True}, pack


def compressed(ignore, *groups):
    """Each group is a pattern of modules, a format, and the arguments for their weights."""
    schemes = [QuantizationScheme(targets=[f"re:{x}"], format=form, weights=how) for x, form, how in groups]
    config = QuantizationConfig(
        config_groups={f"group_{index}": each for index, each in enumerate(schemes)},
        format="mixed-precision" if len({x.format for x in schemes}) > 1 else groups[0][1],
        quantization_status="compressed",
        ignore=ignore,
    )

    def pack(module, weight):
        if module in ignore:
            return None
        scheme = next(x for x in schemes if re.match(x.targets[0].removeprefix("re:"), module))
        how, (outputs, width) = scheme.weights, weight.shape
        tall, wide = how.block_structure or (1, how.group_size or width)
        shape = (1,) if how.strategy == "tensor" else (-(-outputs // tall), width // wide)
        largest = 448 if how.type == "float" else 2 ** (how.num_bits - 1)
        state = {"weight": weight, "weight_scale": ((0.8 + torch.rand(shape)) / largest).bfloat16()}
        if not how.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 4, shape, dtype=torch.int8)
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        stored = compressor.compress(state, scheme)
        widened = stored | {"weight_scale": stored["weight_scale"].float()}
        return stored, compressor.decompress(widened, scheme)["weight"]

    return config.model_dump(mode="json"), pack


PACKED, FP8 = "pack-quantized", {"type": "float", "num_bits": 8}
# A folder is named by its model_type, before the dash. Three have fused matrices.
CHECKPOINTS = {
    "qwen3_moe-packed": lambda: (
        MOE,
        compressed(
            ["lm_head", "model.layers.0.self_attn.q_proj"],
            (".*experts", PACKED, {"num_bits": 4, "group_size": 16}),
            (".*o_proj", PACKED, {"num_bits": 8, "strategy": "channel"}),
            (".*", PACKED, {"num_bits": 4, "group_size": 8, "symmetric": False}),
        ),
    ),
    "qwen3_5_text-floats": lambda: (
        QWEN3_5 | SIZES | {"intermediate_size": 32},
        compressed(
            ["model.layers.0.linear_attn.in_proj_a"],
            (".*(q_proj|qkv)", "float-quantized", FP8 | {"strategy": "block", "block_structure": [8, 16]}),
            (".*(down|out)_proj", "float-quantized", FP8 | {"strategy": "tensor"}),
            (".*up_proj", "int-quantized", {"num_bits": 8, "strategy": "channel"}),
            (".*", "float-quantized", FP8 | {"strategy": "channel"}),
        ),
    ),
    "gpt2-gptq": lambda: (
        SHARED | {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_inner": 64, "n_positions": 256},
        gptq(bits=4, group_size=16, sym=False, dynamic={r"+:.*mlp\.c_fc": {"bits": 8, "sym": True}}),
    ),
    "granitemoehybrid-gptq_v2": lambda: (
        BASE | SIZES | GRANITE | GRANITE4 | {"mamba_n_heads": 4},
        gptq(
            bits=4,
            group_size=32,
            sym=False,
            format="gptq_v2",
            dynamic={r"-:.*1\.self_attn\.k_proj": {}, r"+:.*output_linear": {"group_size": -1}},
        ),
    ),
    "qwen3_moe-awq": lambda: (MOE | {"head_dim": 16}, awq()),
}


def record(name):
    torch.manual_seed(0)
    (settings, (stated, pack)), folder = CHECKPOINTS[name](), REFERENCE / name
    modules = re.compile(
        r"(.*(?:proj\w*|_linear|c_attn|c_fc)" + "|lm_head" * ("floats" in name) + r")\.weight"
    )
    with tempfile.TemporaryDirectory() as plain:
        random_model(name.partition("-")[0], settings, 0).save_pretrained(plain)
        stored = load_file(path := Path(plain, "model.safetensors"))
        widened = {key: x.float() for key, x in stored.items()}
        turned = torch.t if name.startswith("gpt2") else torch.clone
        for found in filter(None, map(modules.fullmatch, widened)):
            if packed := pack(found[1], turned(widened[found[0]])):
                del stored[found[0]]
                stored |= {f"{found[1]}.{key}": x.contiguous() for key, x in packed[0].items()}
                widened[found[0]] = turned(packed[1]).contiguous()
        save_file(widened, path, {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32, **EAGER)
        config = json.loads(Path(plain, "config.json").read_text()) | {"quantization_config": stated}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=8 * STRIDE, dtype=np.int32)
    logits = model(torch.tensor(tokens[None]).long()).logits[0, STRIDE - 1 :: STRIDE].numpy()
    np.savez_compressed(folder / "expected.npz", tokens=tokens, logits=logits)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CHECKPOINTS:
        record(name)
