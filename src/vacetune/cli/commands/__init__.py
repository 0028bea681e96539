"""One module for each command. Each hands its arguments to a workflow."""
