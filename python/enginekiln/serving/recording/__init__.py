"""Records what one launch of a recipe compiles and tunes, for `enginekiln warm`."""
