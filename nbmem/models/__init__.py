"""The families of models, one in each folder, and what they share. No family contains a memory-saving technique."""
