"""Counting memory, moving tensors between tiers, and every call into torch.cuda."""
