"""The plan, and each step from it to a wheel or a bundle."""
