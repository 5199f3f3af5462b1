"""`make gpu-check`: what only a GPU can show, in stages that each fit a short loan of one."""
