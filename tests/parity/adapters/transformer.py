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
