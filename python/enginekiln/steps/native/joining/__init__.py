"""Joins a few recompiled sources to upstream's library, which keeps all the others."""
