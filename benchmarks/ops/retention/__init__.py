"""The parts of the Power Retention benchmark."""
