"""Reads users' speech, pictures, videos and texts as examples. Nothing here imports torch.

A reader is handed a `DataSource` and returns a `Listing`. `tables` turns a file into named columns, and `layouts` says
what those columns mean.
"""

# Importing a type of example registers it, so that `Listing.from_dict` can rebuild any listing.
from nbmem.data import clips, conversations, pictures  # noqa: F401
