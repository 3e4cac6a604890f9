"""Tiny random models of every family in transformers, and the runs that compare them with eager."""
