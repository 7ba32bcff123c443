"""Imports a service of a Compose file as a recipe, with its mounts over the engine as patches."""
