"""Wrong answers to the exercises of lesson 9."""

MISTAKES = [
    ("9.1", "* key_heads", "* query_heads", "share its cache"),
    ("9.1", "layers * 2", "layers", "both keys and values"),
    ("9.2", "attn_mask=visible", "attn_mask=visible, is_causal=True", "would hide some"),
    ("9.2", "positions < prefix", "positions < 4", "a prefix of 9"),
    ("9.3", "q.shape[2]", "keys.shape[1]", "position of the first new token"),
    ("9.3", ", kv_lengths=lengths", "", "Say which rows are valid"),
    ("9.3", "is_causal=True, ", "", "set `is_causal`"),
    ("9.3", "q_offset=first, ", "", "a `q_offset` of its own"),
    ("9.3", "lengths - q.shape[2]", "lengths - 1", "position of the first new token"),
    ("9.3", "enable_gqa=True, ", "", "enable_gqa=True"),
    ("9.4", "max(row * tile - left, 0)", "row * tile - left", "it computes 1, 2, 2, 2, 2, 2"),
]
