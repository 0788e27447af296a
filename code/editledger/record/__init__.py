"""Events on disk, and what follows from them alone."""
