"""Times the paths of any optimizer."""
