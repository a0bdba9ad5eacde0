"""The paged cache: tensors and integers only."""
