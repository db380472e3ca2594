"""Unconditional image diffusion, on the UNet of diffusers."""
