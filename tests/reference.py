"""Attention by its definition, one query at a time."""

import torch


def one_query(query, keys, values, spec):
    """query [heads, d] over keys [n, kv_heads, d], head by head in float64."""
    group, outputs = len(query) // spec.kv_heads, []
    for index, vector in enumerate(query.double()):
        scores = keys[:, index // group].double() @ vector * spec.scale
        scores = (scores / spec.softcap).tanh() * spec.softcap if spec.softcap else scores
        total = scores.exp().sum() + (0 if spec.sinks is None else spec.sinks[index].exp())
        outputs.append(scores.exp() / total @ values[:, index // group].double())
    return torch.stack(outputs).float()
