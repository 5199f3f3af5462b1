"""Finds which of a subject's code has run, and inputs that open the rest."""
