"""What the latent diffusion families share: the pipeline folder, the VAE, buckets and captions."""
