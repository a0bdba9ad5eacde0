"""The ways to shrink a cache. Each fills a seam of `flexdkv.methods.seams`, and knows tensors only."""
