"""The search: which settings of a draft gain most on development tasks, and at what dose."""
