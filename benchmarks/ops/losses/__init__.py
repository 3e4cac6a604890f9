"""The peers of the cross-entropy example."""
