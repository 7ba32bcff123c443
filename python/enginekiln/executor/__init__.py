"""Runs a Remote Execution API service: BuildGrid, PostgreSQL, Redis and buildbox workers."""
