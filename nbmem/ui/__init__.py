"""The panel and the plots. Nothing here imports torch."""
