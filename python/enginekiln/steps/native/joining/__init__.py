"""Joins a few recompiled sources to upstream's library, which keeps the code of all others.

The new objects are linked into a small library that loads upstream's. Each replaced function in
upstream's library jumps to its new version. That takes seconds, where compiling the whole
extension takes hours.
"""
