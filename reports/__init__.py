"""What a person reads: tables, terminal output and the HTML page."""
