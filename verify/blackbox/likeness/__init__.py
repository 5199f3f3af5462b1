"""Which oracle a subject steps as, or which is nearest and where it departs."""
