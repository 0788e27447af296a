"""Scoring and decoding on transformers' own blocks, with our attention cache and a low-rank update for each row."""
