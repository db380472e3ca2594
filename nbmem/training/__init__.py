"""The step, the loop, the engine, saves and the export."""
