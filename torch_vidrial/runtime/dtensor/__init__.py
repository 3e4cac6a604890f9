"""Ops on DTensors. Importing it is slow, so this loads only once a DTensor is met."""
