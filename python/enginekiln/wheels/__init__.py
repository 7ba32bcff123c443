"""The wheel format, and our manifest."""
