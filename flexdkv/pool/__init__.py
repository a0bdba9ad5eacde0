"""The packed pool: layout, packing and attention. Knows tensors only."""
