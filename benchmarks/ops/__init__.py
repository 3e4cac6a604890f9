"""For each op, its shapes, its peers and its rows."""
