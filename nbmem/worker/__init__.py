"""The child process: it answers forecasts, or plans and then trains."""
