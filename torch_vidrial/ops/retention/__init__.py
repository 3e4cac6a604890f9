"""Power Retention."""
