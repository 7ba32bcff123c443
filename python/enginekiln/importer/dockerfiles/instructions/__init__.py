"""Replays the instructions that change files: COPY, ADD and RUN."""
