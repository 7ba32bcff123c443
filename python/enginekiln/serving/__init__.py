"""Installs a build into an environment, starts its server, and compares it with the unpatched."""
