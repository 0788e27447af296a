"""Directions to adapters and controls, in arithmetic that is the same on every machine."""
