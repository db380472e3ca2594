"""Counting memory, moving tensors between the GPU, host RAM and the disk, and every call into torch.cuda."""
