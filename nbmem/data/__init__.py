"""Users' audio, images, video and their lists, read as examples. Nothing here imports torch."""
