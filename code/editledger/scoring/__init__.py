"""Whether a reply answers its task."""
