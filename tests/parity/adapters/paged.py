import torch
import torch.nn.functional as F


def paged_attention(
    query, key_pages, value_pages, block_table, lengths, q_offset=None, scale=None, window=None
):
    """Each request alone, on its own tokens gathered from the pool."""
    pools = [x if torch.is_tensor(x) else x.values * x.scales for x in (key_pages, value_pages)]
    size, out = pools[0].shape[2], torch.zeros_like(query)
    for r, length in enumerate(lengths.tolist()):
        t = torch.arange(length)
        k, v = (pool[block_table[r, t // size], :, t % size].transpose(0, 1) for pool in pools)
        first = length - query.shape[2] if q_offset is None else q_offset[r]
        behind = first + torch.arange(query.shape[2])[:, None] - t
        visible = (behind >= 0) & (behind <= (window[0] if window else torch.inf))
        if visible.any():
            out[r] = F.scaled_dot_product_attention(query[r], k, v, visible, scale=scale, enable_gqa=True)
    return out


def write_pages(pages, tokens, slots):
    """One token at a time."""
    if torch.is_tensor(pages):
        pools, news = [pages.clone()], [tokens]
    else:
        scales = tokens.abs().amax(-1, keepdim=True) / 127
        pools, news = [pages.values.clone(), pages.scales.clone()], [(tokens / scales).round(), scales]
    for pool, new in zip(pools, news, strict=True):
        for slot, token in zip(slots.flatten().tolist(), new.reshape(-1, *new.shape[-2:]), strict=True):
            if slot >= 0:
                page, place = divmod(slot, pool.shape[2])
                pool[page, :, place] = token
    return pools
