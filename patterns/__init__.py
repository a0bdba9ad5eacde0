"""The shipped patterns, installed as `flexdkv.shipped`."""
