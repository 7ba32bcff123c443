"""Scripts that run on the executor's own Python, and so import nothing from enginekiln."""
