"""What COPY, ADD and RUN do to a stage."""
