"""The dry run, the forecast made from it, and the planner."""
