"""The plan of the kernel that appends."""
