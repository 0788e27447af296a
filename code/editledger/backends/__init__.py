"""Where one shard's arms run."""
