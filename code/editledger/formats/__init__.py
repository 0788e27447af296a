"""Readers of users' files. Whatever they refuse is a `BadInput` that names the place and the remedy."""
