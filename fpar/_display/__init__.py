"""How Shards and traces show themselves, as text and as HTML."""
