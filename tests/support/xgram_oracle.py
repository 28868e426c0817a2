"""X-GRAM's formulas in plain Python and float64, one token at a time. Shares no code with gramlet."""

import math

import torch

PAIRS = [
    (11400714819323198485, 14313749767032793493),
    (18397679294719823053, 13627969195753728349),
    (7109453100751438417, 1609587929392839161),
    (15404834773449339307, 10041221585803275913),
]


def routes(counts, config, pair):
    """{token: [(row, coefficient), ...]}"""
    if not config.hashing:
        return {token: [(token, 1)] for token in range(len(counts))}
    vips, aliases = config.vip_tokens, config.aliases
    order = sorted(range(len(counts)), key=lambda token: (-counts[token], token))
    reserved = vips * (1 + aliases)
    size = (int(config.table_ratio * len(counts)) - reserved) // config.buckets

    def decaying(rows):
        shares = [config.alias_decay**slot for slot in range(len(rows))]
        return [(row, 2 * share / sum(shares)) for row, share in zip(rows, shares, strict=True)]

    found = {
        token: decaying([rank, *range(vips + rank * aliases, vips + (rank + 1) * aliases)])
        for rank, token in enumerate(order[:vips])
    }
    tail, buckets = order[vips:], [[] for _ in range(config.buckets)]
    total = sum(counts[token] for token in tail)
    masses = [(counts[token] / total) ** config.smoothing for token in tail]
    for place, token in enumerate(tail):
        buckets[min(config.buckets - 1, int(sum(masses[:place]) / (sum(masses) / config.buckets)))].append(
            token
        )
    for number, bucket in enumerate(buckets):
        first = reserved + number * size
        for rank, token in enumerate(bucket):
            if len(bucket) <= size:
                found[token] = decaying([first + p for p in range(rank, size, len(bucket))][: 1 + aliases])
            else:
                found[token] = [(first + token * a % 2**63 % size, 1) for a in PAIRS[pair]]
    return found


def signal(memory, block, site, tokens):
    """[tokens, width], for one document."""
    state = {name: tensor.double() for name, tensor in memory.state_dict().items()}
    kernels, total = memory.settings["views"][site], 0
    for number, kernel in enumerate(kernels):
        own = {
            name.removeprefix(f"layers.{block}.{site}.{number}."): tensor for name, tensor in state.items()
        }
        table = own["table.weight"]
        gates = own["row_gates"].sigmoid() if memory.config.hashing else torch.ones(len(table))
        routed = routes(memory.token_counts.tolist(), memory.config, number % 4)
        e = [sum(weight * gates[row] * table[row] for row, weight in routed[token]) for token in tokens]
        n = [vector / math.sqrt(vector.square().mean() + 1e-5) for vector in e]
        outputs = []
        for t, y in enumerate(e):
            if kernel:
                taps = [(i, n[t - kernel + 1 + i]) for i in range(kernel) if t - kernel + 1 + i >= 0]
                u = sum(own["content_taps"][:, i] * past for i, past in taps)
                z = own["gate_bias"] + sum(own["gate_taps"][:, i] * past for i, past in taps)
                y = y + u * z * z.sigmoid()
            outputs.append(y)
        total = total + own["strength"] * torch.stack(outputs)
    return total * math.sqrt(block + 1 if memory.config.depth_scale else 1) / math.sqrt(len(kernels))
