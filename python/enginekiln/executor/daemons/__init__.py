"""Scripts for the executor's own Python. They import nothing from enginekiln."""
