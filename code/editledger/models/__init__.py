"""Checkpoints, tokenising, and what differs between architectures."""
