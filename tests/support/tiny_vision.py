"""Tiny random vision checkpoints, built by transformers, whose image processors and models give the expected values."""

import base64
import io
import json
from functools import cache

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support.tiny_models import BASE, DELTA_NET, EXPERTS, _mean, byte_tokenizer

IMAGE = "<image>"
IMAGE_ID = 258
_SPECIAL = [IMAGE, "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# Like SmolVLM's first one, it shows nothing of a content that is a string.
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}(<image>){% endif %}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
_TEXT = BASE | {"vocab_size": 272, "pad_token_id": None}
_LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_QWEN_TEXT = _TEXT | DELTA_NET | {"rope_parameters": _ROPE, "mtp_num_hidden_layers": 1}


def _tiles(model_type, patch, side, merge, text=(), tower=()):
    """The tiles of a side that is no multiple of the patch lose their edges, as those of SmolVLM-2.2B do."""
    config = {
        "model_type": model_type,
        "text_config": {"model_type": "llama", **_TEXT, **dict(text)},
        "vision_config": _SIGLIP | {"patch_size": patch, "image_size": side} | dict(tower),
        "scale_factor": merge,
        "pad_token_id": None,
    }
    return config, {"size": {"longest_edge": 3 * side}, "max_image_size": {"longest_edge": side}}


def _grid(model_type, text, tower=(), **options):
    config = {"model_type": model_type, "text_config": text, "vision_config": _QWEN_TOWER | dict(tower), **options}
    return config, {"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 4}


FAMILIES = {
    "idefics3": _tiles("idefics3", patch=4, side=16, merge=2),
    "smolvlm": _tiles("smolvlm", patch=2, side=13, merge=3),
    "qwen3.5": _grid("qwen3_5", _QWEN_TEXT, tie_word_embeddings=True),
    "qwen3.5-moe": _grid("qwen3_5_moe", _QWEN_TEXT | EXPERTS | {"shared_expert_intermediate_size": 32}),
    # With head sizes that every vendor takes.
    "idefics3-128": _tiles("idefics3", 4, 16, 2, {"head_dim": 128}, {"hidden_size": 256}),
    "qwen3.5-128": _grid(
        "qwen3_5",
        _QWEN_TEXT | dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 128),
        {"hidden_size": 256},
    ),
}


class VisionCheckpoint:
    def __init__(self, root, family):
        settings, processing = json.loads(json.dumps(FAMILIES[family]))
        self.folder, self.is_qwen = root / f"vision-{family}", "qwen" in family
        torch.manual_seed(0)
        config = AutoConfig.for_model(**settings, image_token_id=IMAGE_ID)
        self.model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        for name, weight in self.model.named_parameters():
            in_tower = "visual" in name or "vision" in name
            mean = float("norm" in name and "weight" in name) if in_tower else _mean(name, config.text_config)
            weight.data.normal_(mean, min(0.15, 1.2 * weight[0].numel() ** -0.5))
        self.model.save_pretrained(self.folder)
        if self.is_qwen:
            _add_draft_head(self.folder, self.model)
        self.tokenizer = byte_tokenizer()
        self.tokenizer.add_tokens(_SPECIAL, special_tokens=True)
        self.tokenizer.chat_template = TEMPLATE
        self.tokenizer.save_pretrained(self.folder)
        self.images = (Qwen2VLImageProcessorPil if self.is_qwen else Idefics3ImageProcessorPil)(**processing, **_LEVELS)
        self.images.save_pretrained(self.folder)

    def inputs(self, text, images):
        """What transformers' processor makes. Qwen's own needs torchvision for videos, so its one rule is here."""
        if not images:
            return {"input_ids": torch.tensor([self.tokenizer.encode(text)])}
        if not self.is_qwen:
            processor = Idefics3Processor(self.images, self.tokenizer, self.model.model.image_seq_len)
            return dict(processor(text=text, images=list(images), return_tensors="pt"))
        inputs = dict(self.images(list(images), return_tensors="pt"))
        counts, pieces = (inputs["image_grid_thw"].prod(1) // 4).tolist(), text.split(IMAGE)
        text = "".join(piece + IMAGE * count for piece, count in zip(pieces, [*counts, 0], strict=True))
        return inputs | {"input_ids": torch.tensor([self.tokenizer.encode(text)])}

    def seeing(self, text, images):
        """A model of token ids alone, for `assert_logprobs_match`, whose prompt must be this one."""
        inputs = self.inputs(text, images)
        prompt = inputs["input_ids"]

        def model(tokens):
            assert tokens[:, : prompt.shape[1]].tolist() == prompt.tolist()
            is_image = (tokens == IMAGE_ID) & (torch.arange(tokens.shape[1]) < prompt.shape[1])
            own = {"mm_token_type_ids": is_image.int()} if self.is_qwen and images else {}
            self.model.model.rope_deltas = None
            return self.model(**inputs | own | {"input_ids": tokens, "attention_mask": None, "use_cache": False})

        return model


def _add_draft_head(folder, model):
    """Its weights do not matter to the answers, so they are those of the full-attention layer, and random."""
    from safetensors.torch import load_file, save_file

    stored, layer = load_file(folder / "model.safetensors"), "model.language_model.layers.1."
    head = {name.replace(layer, "mtp.layers.0."): x.clone() for name, x in stored.items() if name.startswith(layer)}
    width = model.config.text_config.hidden_size
    head |= {
        f"mtp.{name}.weight": torch.zeros(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    head["mtp.fc.weight"] = 0.1 * torch.randn(width, 2 * width)
    save_file(stored | head, folder / "model.safetensors", {"format": "pt"})


@cache
def vision_checkpoint(checkpoints, family="idefics3"):
    """`checkpoints` is the fixture."""
    return VisionCheckpoint(checkpoints.root, family)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def with_images(text, images):
    return {"prompt": text, "multi_modal_data": {"image": images}}
