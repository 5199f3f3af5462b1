"""Result files of many runs: their readers, the shifts in them, and the report."""
