"""Tiny checkpoints in 8 bits. transformers, on the values that they stand for, gives the expected results."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from polyport.registry.discovery import open_platform
from support.tiny_models import Checkpoints, as_prompts, assert_logprobs_match, random_tokens
from support.vendor_checks import greedy, open_model

FP8 = torch.float8_e4m3fn
E4M3 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
# Released checkpoints leave these in 16 bits. So the delta net's stacked projection is a mixture.
SKIPPED = r".*(lm_head|\.gate|shared_expert_gate|in_proj_b?a?)$"


def compressed(inputs=E4M3 | {"strategy": "token", "dynamic": True}, ignore=(f"re:{SKIPPED}",), **weights):
    group = {"targets": ["Linear"], "weights": E4M3 | weights, "input_activations": inputs}
    empty = {"sparsity_config": {}, "transform_config": {}, "kv_cache_scheme": None}
    method = {"quant_method": "compressed-tensors", "format": "float-quantized" if inputs else "naive-quantized"}
    return method | empty | {"config_groups": {"group_0": group}, "ignore": list(ignore)}


def fp8(**fields):
    skipped = ["shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"]
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": skipped} | fields


# Each has its config, the rows and columns that share a scale, the scale's suffix, and its type.
FORMATS = {
    "tensor": (compressed(E4M3, strategy="tensor"), (None, None), "_scale", torch.bfloat16),
    "channel": (compressed(strategy="channel"), (1, None), "_scale", torch.bfloat16),
    "group": (compressed(None, strategy="group", group_size=16), (1, 16), "_scale", torch.float16),
    "block": (compressed(strategy="block", block_structure=[24, 64]), (24, 64), "_scale", torch.float32),
    "everything": (compressed(strategy="channel", ignore=()), (1, None), "_scale", torch.float32),
    "fp8-static": (fp8(activation_scheme="static"), (None, None), "_scale", torch.float32),
    "fp8-block": (fp8(weight_block_size=[32, 32], fmt="e4m3"), (32, 32), "_scale_inv", torch.float32),
    "fp8-ue8m0": (fp8(weight_block_size=[20, 48], scale_fmt="ue8m0"), (20, 48), "_scale_inv", torch.float8_e8m0fnu),
}


def on_grid(weight):
    """Such values are exact in FP8 under any scale from 2**-9 to 2**-4."""
    return (weight.clamp(-0.75, 0.75) * 16).to(FP8).float() / 16


def encode(weight, block):
    """Every block gets a scale of its own, at random."""
    sizes = [own or whole for own, whole in zip(block, weight.shape[-2:], strict=True)]
    counts = [-(-whole // own) for own, whole in zip(sizes, weight.shape[-2:], strict=True)]
    scales = 2.0 ** torch.randint(-9, -3, (*weight.shape[:-2], *counts))
    spread = scales.repeat_interleave(sizes[0], -2).repeat_interleave(sizes[1], -1)
    return (weight / spread[..., : weight.shape[-2], : weight.shape[-1]]).to(FP8), scales


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, edit):
    """All files become one. `edit` gives the changes, with None for a tensor that goes."""
    tensors = {}
    for file in list(folder.glob("model*.safetensors*")):
        tensors |= {name: each.clone() for name, each in load_file(file).items()} if file.suffix != ".json" else {}
        file.unlink()
    tensors |= edit(tensors)
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "model.safetensors")


def store_in_fp8(folder, parameters, form, fused=False):
    """Moves the matrices, in the files and among the parameters, to values that FP8 holds exactly."""
    config, block, suffix, scale_dtype = FORMATS[form]

    def edit(tensors):
        changes = {name: on_grid(x) for name, x in tensors.items() if x.ndim > 1 and "layer_scale" not in name}
        for name in list(changes) if fused else ():
            if match := re.fullmatch(r"(.*experts)\.\d+\.(gate|up|down)_proj\.weight", name):
                changes[name], stem = None, match[1]
                count = sum(each.startswith(f"{stem}.") and "down" in each for each in tensors)
                for target, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
                    each = [on_grid(tensors[f"{stem}.{i}.{part}_proj.weight"]) for i in range(count) for part in parts]
                    changes[f"{stem}.{target}_proj"] = torch.cat(each).unflatten(0, (count, -1))
        for name, weight in list(changes.items()):
            module = name.removesuffix(".weight")
            is_skipped = form != "everything" and re.match(SKIPPED, module)
            if weight is None or is_skipped or re.search("embed|conv1d", name):
                continue
            changes[name], scales = encode(weight, block)
            changes[name + suffix] = (scales.squeeze() if form == "fp8-static" else scales).to(scale_dtype)
            if form in ("tensor", "fp8-static"):
                changes[f"{module}.input_scale"] = torch.tensor([0.01])
        return changes

    for weight in (weight for weight in parameters if weight.ndim > 1):
        weight.data = on_grid(weight.data)
    edit_tensors(folder, edit)
    edit_config(folder, quantization_config=config)


class _Changed(Checkpoints):
    def reference(self, family="llama"):
        if family not in self._models:
            model = super().reference(family)
            self.change(model, self.root / family)
        return self._models[family]


class StoredInFp8(_Changed):
    def __init__(self, root, form, fused=False):
        super().__init__(root)
        self._form, self._fused = form, fused

    def change(self, model, folder):
        store_in_fp8(folder, [*model.parameters(), *getattr(model, "draft_parameters", ())], self._form, self._fused)


class RoundedAtLoad(_Changed):
    """The files keep their 16 bits, and the models get what the option `quantization` should make of them."""

    def __init__(self, root, quantization):
        super().__init__(root)
        self._quantization = quantization

    def change(self, model, folder):
        head = None if self._quantization == "fp8" else model.lm_head.weight
        for name, weight in model.named_parameters():
            if weight is head or (weight.ndim > 1 and "proj" in name):
                blocks = weight.data.split(32 if self._quantization == "int8" else weight.shape[-1], -1)
                weight.data = torch.cat(list(map(self._rounded, blocks)), -1)

    def _rounded(self, block):
        largest = block.abs().amax(-1, keepdim=True)
        if self._quantization == "fp8":
            return (block / (largest / 448)).to(FP8).float() * (largest / 448)
        scale = (largest / 127).bfloat16().float()
        return (block / scale).round().clamp(-127, 127) * scale


def with_cache_scales(root):
    """A Qwen3 in FP8, whose scales for the cache are far from 1 and from each other."""
    stored, scales = StoredInFp8(root, "fp8-block"), {"0.self_attn.k": 0.02, "0.self_attn.v": 0.3}
    scales |= {"1.self_attn.k": 4.0, "1.self_attn.v": 0.05}
    changes = {f"model.layers.{name}_scale": torch.tensor(scale) for name, scale in scales.items()}
    edit_tensors(stored.folder("qwen3-128"), lambda _: changes)
    return stored


def assert_fp8_matches(stored, device, backend):
    """With fresh, continued and replayed steps. The cache is in FP8 wherever the device has such a type."""
    has_fp8 = open_platform(device).fp8_cache_dtype is not None
    options = {"kv_cache_dtype": "fp8" if has_fp8 else "auto", "backend": backend and f"attention={backend}"}
    with open_model(stored, "qwen3-128", device, **options, max_num_batched_tokens=24) as llm:
        results = llm.generate(as_prompts(random_tokens(5, 1), random_tokens(30, 2)), greedy(4))
        assert ("attention [fp8 cache]" in llm.explain()) == has_fp8
    for result in results:
        assert_logprobs_match(stored.reference("qwen3-128"), result, 0.4 if has_fp8 else 0.08)
