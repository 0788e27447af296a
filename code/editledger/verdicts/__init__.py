"""Observations to measures, measures to verdicts, events to one view of an entry."""
