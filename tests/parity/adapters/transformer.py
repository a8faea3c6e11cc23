import pytest
import torch
import torch.nn.functional as F


def rope(x, cos, sin, interleaved=False):
    """A rotation is a multiplication by a complex number."""
    half = cos.shape[-1]
    a, b = (
        (x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2])
        if interleaved
        else (x[..., :half], x[..., half : 2 * half])
    )
    z = torch.complex(a, b) * torch.complex(cos, sin)
    turned = torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)
    return torch.cat([turned, x[..., 2 * half :]], -1)


def scaled_dot_product_attention(query, key, value, **options):
    """Offsets, lengths, windows and segments become one explicit mask."""
    if options.keys() & {"softcap", "dropout_p", "return_lse"}:
        pytest.skip("PyTorch has no such option")
    extra = {
        name: options.pop(name)
        for name in ("q_offset", "kv_lengths", "window", "segment_ids")
        if name in options
    }
    if not extra and not (options.get("is_causal") and "attn_mask" in options):
        return F.scaled_dot_product_attention(query, key, value, **options)
    keys = torch.arange(key.shape[-2])
    position = torch.arange(query.shape[-2])[:, None] + torch.as_tensor(extra.get("q_offset", 0)).reshape(
        -1, 1, 1, 1
    )
    left, right = (1 << 30 if bound is None else bound for bound in extra.get("window", (None, None)))
    visible = (keys >= position - left) & (
        keys <= position + (0 if options.pop("is_causal", False) else right)
    )
    if "kv_lengths" in extra:
        visible = visible & (keys < extra["kv_lengths"].reshape(-1, 1, 1, 1))
    if (segments := extra.get("segment_ids")) is not None:
        of_query, of_key = segments if isinstance(segments, tuple) else (segments, segments)
        visible = visible & (of_query[:, None, :, None] == of_key[:, None, None, :])
    if "attn_mask" in options:
        visible = torch.where(visible, options.pop("attn_mask"), -torch.inf)
    return F.scaled_dot_product_attention(query, key, value, attn_mask=visible, **options)


def linear_attention(query, key, value, log_decay=None, beta=None, scale=None, **options):
    """PyTorch has none, so this is the loop as one matrix for each token: S ← (I − β k kᵀ) D S + β k vᵀ."""
    batch, heads, length, width = key.shape
    state = options.get("initial_state", key.new_zeros(batch, heads, width, value.shape[-1]))
    outs = [value.new_zeros(*query.shape[:2], 0, value.shape[-1])]
    for t in range(length):
        k, v = key[:, :, t, :, None], value[:, :, t, None, :]
        keep = torch.eye(width, dtype=key.dtype)
        if beta is not None:
            keep, v = keep - beta[:, :, t, None, None] * k @ k.mT, beta[:, :, t, None, None] * v
        if log_decay is not None:
            keep = keep * log_decay[:, :, t].exp().reshape(
                batch, heads, 1, width if log_decay.ndim == 4 else 1
            )
        state = keep @ state + k @ v
        outs.append(query[:, :, t, None] @ state.repeat_interleave(query.shape[1] // heads, 1))
    out = torch.cat(outs, 2) * (width**-0.5 if scale is None else scale)
    return (out, state) if options.get("return_state") else out
