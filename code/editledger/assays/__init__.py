"""Patching assays: materials in, raw scores out."""
