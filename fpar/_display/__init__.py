"""The text and HTML displays of `Shards` and of traces."""
