"""Teacher-forced checks of an edit at decision points, before any task is run."""
