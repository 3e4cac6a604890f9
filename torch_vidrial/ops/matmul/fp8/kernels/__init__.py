"""Plans and configs of the FP8 products."""
