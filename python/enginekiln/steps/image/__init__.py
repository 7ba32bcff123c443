"""From wheels and pinned packages to an OCI image."""
