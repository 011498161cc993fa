"""Each family's checkpoint and adapters, with the plain dense models that give the expected logits."""

import warnings
from contextlib import ExitStack
from copy import copy
from functools import cache, cached_property

import torch
from safetensors.torch import load_file, save_file

from support import tiny_models, tiny_vision
from support.adapters import make_adapter

VISION = "vision-"
FAMILIES = [*tiny_models.FAMILIES, *(VISION + name for name in tiny_vision.FAMILIES if not name.endswith("-128"))]
WIDE_FAMILIES = [f"{name}-128" for name in (*tiny_models.FAMILIES, f"{VISION}idefics3", f"{VISION}qwen3.5")]
"""With head sizes that every vendor takes."""
_TABLES = "embed_tokens|lm_head"


def has_draft_heads(family):
    return "qwen3.5" in family and "scaled" not in family


class Dense:
    """One model, with or without an adapter."""

    def __init__(self, model, vision, request=None):
        self.model, self._vision, self.request = model, copy(vision), request
        self.config = model.config.get_text_config()
        if vision:
            self._vision.model = model

    @torch.inference_mode()
    def run(self, tokens, text, images):
        """The logits after each token, and how close each row's routers came to choosing other experts."""
        gaps = [torch.full((len(tokens),), torch.inf)]

        def note_gap(router, inputs):
            best = (inputs[0] @ router.weight.T).topk(self.config.num_experts_per_tok + 1).values
            gaps.append((best[..., -2] - best[..., -1]).flatten())

        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if name.endswith(".mlp.gate"):
                    hooks.enter_context(module.register_forward_pre_hook(note_gap))
            model = self._vision.seeing(text, images) if self._vision else self.model
            return model(torch.tensor([tokens])).logits[0].float(), torch.stack(gaps).amin(0)


class Family:
    def __init__(self, checkpoints, name, is_quantised):
        self.name, self.vision = name, None
        if is_quantised:
            checkpoints = tiny_models.Checkpoints(checkpoints.root / "ternary")
        if name.startswith(VISION):
            self.vision = tiny_vision.vision_checkpoint(checkpoints, name.removeprefix(VISION))
        self.folder = self.vision.folder if self.vision else checkpoints.folder(name)
        self.tokenizer = self.vision.tokenizer if self.vision else tiny_models.byte_tokenizer()
        self.base = Dense(self.vision.model if self.vision else checkpoints.reference(name), self.vision)
        if is_quantised:
            _make_ternary(self.base.model, self.folder)

    @cached_property
    def adapters(self):
        """Two ranks on the decoder's layers, and one that changes the token tables and adds to them."""
        layers = "|".join(self._adaptable())
        added = {} if self.vision else {"tokens": self.base.config.vocab_size + 5}
        kinds = [
            {"target_modules": layers},
            {"target_modules": layers, "r": 20, "use_dora": True},
            {"target_modules": rf"(.*\.)?({_TABLES})", **added},
        ]
        with warnings.catch_warnings(action="ignore"):
            made = [
                make_adapter(self.base.model, self.folder.with_name(f"{self.name}-adapter-{seed}"), seed, **kind)
                for seed, kind in enumerate(kinds)
            ]
        return [Dense(model.base_model.model, self.vision, request) for request, model in made]

    def _adaptable(self):
        """All but the projections that our dense variants rewire, and names that PEFT takes for routed experts'."""
        config, left_out = self.base.config, ["visual", "vision", "connector", "lm_head"]
        if early := getattr(config, "num_key_value_layers", None):
            late = range(early, config.num_hidden_layers)
            left_out += [f"{index}.self_attn.{each}_proj" for index in late for each in "qkv"]
        left_out += ["q_proj"] * hasattr(config, "layer_scale")
        left_out += [".mlp."] * (config.model_type in ("qwen3_moe", "qwen3_next"))
        return [
            name
            for name, module in self.base.model.named_modules()
            if isinstance(module, torch.nn.Linear) and not any(part in name for part in left_out)
        ]


def _make_ternary(model, folder):
    """Each row of a matrix then holds only 0 and one magnitude, so it is its own dequantised form however it is cut."""

    def ternary(name, weight):
        if weight.ndim != 2 and "experts" not in name:
            return weight
        size = 127 * (weight.abs().amax(-1, keepdim=True) / 254).log2().round().exp2()  # int8's scale is exact too
        return size * weight.sign() * (weight.abs() > size / 2)

    for name, weight in model.named_parameters():
        weight.data = ternary(name, weight.data)
    for file in folder.glob("*.safetensors"):
        save_file({name: ternary(name, each) for name, each in load_file(file).items()}, file, {"format": "pt"})


family_named = cache(Family)
