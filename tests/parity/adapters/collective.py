"""The single-device computation that each collective operator spreads out. Arrays come stacked by device."""

import torch
import torch.nn.functional as F


def all_gather_matmul(input, other, axis_name):
    return torch.stack([torch.cat(list(input), -2) @ columns for columns in other])


def _whole_product(input, other):
    return torch.cat(list(input), -1) @ torch.cat(list(other))


def matmul_reduce_scatter(input, other, axis_name):
    return torch.stack(_whole_product(input, other).tensor_split(len(input), -2))


def matmul_all_reduce(input, other, axis_name):
    return torch.stack([_whole_product(input, other)] * len(input))


def all_to_all_ragged_dot(lhs, rhs, group_sizes, axis_name):
    def on_device(rows, sizes):
        *groups, rest = rows.tensor_split(sizes.cumsum(0))
        products = [group @ expert for group, expert in zip(groups, rhs.flatten(0, 1), strict=True)]
        return torch.cat([*products, rows.new_zeros(len(rest), rhs.shape[-1])])

    return torch.stack(list(map(on_device, lhs, group_sizes)))


def ring_attention(query, key, value, axis_name, segment_ids=None, window=None, **options):
    if window is not None:
        (left, right), length = window, len(query) * query.shape[-2]
        band = torch.ones(length, length, dtype=torch.bool).triu(-left)
        options["attn_mask"] = band.tril(0 if options.pop("is_causal", False) else right)
    if segment_ids is not None:
        ids = torch.cat(list(segment_ids), -1)
        same = ids[..., None, :, None] == ids[..., None, None, :]
        options["attn_mask"] = same.tril() if options.pop("is_causal", False) else same
    out = F.scaled_dot_product_attention(*(torch.cat(list(x), -2) for x in (query, key, value)), **options)
    return torch.stack(out.tensor_split(len(query), -2))
