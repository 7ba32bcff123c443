"""Speeds up a whole YuE2 pipeline: modes, GPU memory, saved models and batches of songs."""
