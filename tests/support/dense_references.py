"""What transformers lacks, written densely over its modules. Each turns a saved model into a variant, on disk too."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn


def _random(*shape, mean=0.0):
    return torch.randn(shape) * 0.15 + mean


def _store(folder, tensors, **config):
    file = folder / "model.safetensors"
    save_file(load_file(file) | {name: each.detach().contiguous() for name, each in tensors.items()}, file)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def swiftkv(model, folder):
    """Every row goes through every layer. A late layer's k_proj and v_proj ignore their own input."""
    config, layers, shared = model.config, model.model.layers, {}
    early, group = config.num_key_value_layers, getattr(config, "key_value_group_size", 1)
    added = {"model.norm_swiftkv.weight": _random(config.hidden_size, mean=1.0)}

    def remember(_module, _inputs, hidden):
        scale = torch.rsqrt(hidden.square().mean(-1, keepdim=True) + config.rms_norm_eps)
        shared["input"] = hidden * scale * added["model.norm_swiftkv.weight"]

    layers[early - 1].register_forward_hook(remember)
    for index in range(early, len(layers)):
        attention, leader = layers[index].self_attn, layers[index - (index - early) % group].self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            if name == "q_proj" or attention is leader:
                for key, weight in getattr(attention, name).named_parameters():
                    weight.data = added[f"model.layers.{index}.self_attn.{name}_swiftkv.{key}"] = _random(*weight.shape)
                if name != "q_proj":
                    getattr(attention, name).register_forward_pre_hook(lambda *_: shared["input"])
            else:
                setattr(attention, name, getattr(leader, name))
    family = {"llama": "Llama", "qwen2": "Qwen2"}[config.model_type]
    _store(folder, added, model_type=f"{config.model_type}_swiftkv", architectures=[f"{family}SwiftKVForCausalLM"])
    return model


def scaled_and_ungated(model, folder):
    """Outputs times 1 + a weight, attention whose gate is always open, and a sigmoid in the delta net's gate."""
    config, added = model.config, {}
    prefix = next(name for name in load_file(folder / "model.safetensors") if "embed" in name).partition("embed")[0]
    for index, layer in enumerate(model.model.layers):
        mixer = layer.self_attn if hasattr(layer, "self_attn") else layer.linear_attn
        for name, module in (("attn", mixer), ("ffn", layer.mlp)):
            scale = added[f"{prefix}layers.{index}.{name}_layer_scale"] = _random(1, 1, config.hidden_size)
            module.register_forward_hook(
                lambda _, __, y, scale=scale: (y[0] * (1 + scale), *y[1:]) if isinstance(y, tuple) else y * (1 + scale)
            )
        if hasattr(layer, "self_attn"):
            halves = (config.num_attention_heads, 2, config.head_dim)
            added[f"{prefix}layers.{index}.self_attn.q_proj.weight"] = mixer.q_proj.weight.unflatten(0, halves)[
                :, 0
            ].flatten(0, 1)
            is_gate = torch.tensor([[False], [True]]).expand(halves).flatten()
            mixer.q_proj.register_forward_hook(lambda _, __, y, is_gate=is_gate: y.masked_fill(is_gate, 50.0))
        else:
            mixer.norm.forward = lambda x, z, gain=mixer.norm.weight: (
                x * torch.rsqrt(x.square().mean(-1, keepdim=True) + config.rms_norm_eps) * gain * z.sigmoid()
            )
    _store(folder, added)
    return model


class DraftHeads(nn.Module):
    """MTP with no cache: each turn recomputes all of its rows."""

    def __init__(self, model):
        super().__init__()
        config, norm = model.config, type(model.model.norm)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, norm(config.hidden_size, eps=config.rms_norm_eps))
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        layer, full = type(model.model.layers[0]), config.layer_types.index("full_attention")
        self.layers = nn.ModuleList(layer(config, full) for _ in range(config.mtp_num_hidden_layers))
        for weight in self.parameters():
            weight.data = _random(*weight.shape)

    @torch.inference_mode()
    def guess(self, model, tokens, count):
        """The logits of each greedy draft after these tokens."""
        base, tokens, found = model.model, list(tokens), []
        hidden = base(torch.tensor([tokens[:-1]])).last_hidden_state
        for turn in range(count):
            embedded = self.pre_fc_norm_embedding(base.embed_tokens(torch.tensor([tokens[1:]])))
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
            rows = x.shape[1]
            angles = base.rotary_emb(x, torch.arange(rows).expand(3, 1, rows))
            mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
            y = self.layers[turn % len(self.layers)](x, position_embeddings=angles, attention_mask=mask)
            hidden = torch.cat([hidden, self.norm(y[:, -1:])], 1)
            found.append(model.lm_head(hidden[0, -1]))
            tokens.append(int(found[-1].argmax()))
        return found


def with_draft_heads(model, folder):
    heads = DraftHeads(model).eval()
    _store(folder, {f"mtp.{name}": weight for name, weight in heads.named_parameters()})
    model.draft_parameters = list(heads.parameters())
    model.guess = lambda tokens, count: heads.guess(model, tokens, count)
    return model


# By the config field that asks for each.
VARIANTS = {
    "num_key_value_layers": swiftkv,
    "layer_scale": scaled_and_ungated,
    "mtp_num_hidden_layers": with_draft_heads,
}
