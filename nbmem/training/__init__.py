"""The step, the loop, the engines, checkpoints and exports."""
