"""Builds patched LLM engines as wheels, bundles and images. docs/concepts.md explains its terms.

In short: a *base* is an unpatched engine, a *series* is a folder of patches, and a *lane* is a
named base with its series and its locked packages. A *companion* is another package of a lane that
is patched too. A *bundle* is a folder with every wheel of a lane.
"""

__version__ = "0.3.0"
