"""Times the back ends of any optimizer."""
