"""EAGLE as its papers define it, from a dictionary of tensors: no cache, no kernel and none of the library."""

import torch
import torch.nn.functional as F


def draft_logits(weights, config, stock, tokens, chain):
    """Logits for the token after each of `tokens`, `tokens + chain[:1]`, ... when `chain` is drafted.

    `weights` and `config` are a checkpoint's files, as dictionaries.
    """
    weights = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in weights.items()}
    eagle3 = "norm.weight" in weights
    embedding = weights.get("embed_tokens.weight", stock.get_input_embeddings().weight)
    output = weights.get("lm_head.weight", stock.get_output_embeddings().weight)

    def norm(name, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + config["rms_norm_eps"]).rsqrt() * weights[f"{name}.weight"]

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def attention(name, x):
        width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        q, k, v = (linear(f"{name}.{part}_proj", x).view(len(x), -1, width).transpose(0, 1) for part in "qkv")
        angles = torch.arange(len(x))[:, None] * config.get("rope_theta", 1e4) ** (-torch.arange(0, width, 2) / width)
        turn = torch.polar(torch.ones_like(angles), angles)
        q, k = (torch.complex(*part.chunk(2, -1)) * turn for part in (q, k))
        q, k = (torch.cat([part.real, part.imag], -1) for part in (q, k))
        k, v = (part.repeat_interleave(len(q) // len(part), 0) for part in (k, v))
        scores = q @ k.mT / width**0.5 + torch.full((len(x), len(x)), -torch.inf).triu(1)
        return linear(f"{name}.o_proj", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))

    def run(states, ids):
        z, embedded = states, embedding[ids]
        if not eagle3:
            z = linear("fc", torch.cat([embedded, z], -1))
        for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
            if layer != "layers.0":
                x = norm(f"{layer}.input_layernorm", z)
            elif eagle3:
                normed = norm(f"{layer}.hidden_norm", z)
                x = torch.cat([norm(f"{layer}.input_layernorm", embedded), normed], -1)
                z = normed if config.get("norm_before_residual") else z
            else:
                x = z
            z = z + attention(f"{layer}.self_attn", x)
            x = norm(f"{layer}.post_attention_layernorm", z)
            z = z + linear(
                f"{layer}.mlp.down_proj",
                F.silu(linear(f"{layer}.mlp.gate_proj", x)) * linear(f"{layer}.mlp.up_proj", x),
            )
        if not eagle3:
            z = linear("up", z) if "up.weight" in weights else z
            return z[-1], output @ z[-1]
        return (norm("norm", z) if config.get("norm_output") else z)[-1], output @ norm("norm", z)[-1]

    with torch.no_grad():
        hidden = [state[0, :-1] for state in stock(torch.tensor([tokens]), output_hidden_states=True).hidden_states]
        states, layers = hidden[-1], len(hidden) - 1
        if eagle3:
            taps = [hidden[tap] for tap in config.get("eagle_aux_hidden_state_layer_ids", (2, layers // 2, layers - 3))]
            states = torch.cat(
                [norm(f"fc_norm.{i}", tap) if config.get("fc_norm") else tap for i, tap in enumerate(taps)], -1
            )
            states = linear("fc", norm("input_norm", states) if config.get("norm_before_fc") else states)
        logits = []
        for depth in range(len(chain) + 1):
            state, found = run(states, tokens[1:] + chain[:depth])
            states = torch.cat([states, state[None]])
            logits.append(found)
    return torch.stack(logits)
