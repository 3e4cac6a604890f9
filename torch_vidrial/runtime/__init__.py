"""The way from a call to a launch: ops, their gradients, kernels and replays."""
