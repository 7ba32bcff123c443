"""Creates a user's own repository, for `enginekiln init`."""
