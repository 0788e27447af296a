"""Tasks in, outcomes out, for every arm of a shard."""
