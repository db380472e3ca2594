"""The release, where the build and every layer can read it."""

__version__ = "0.2.0"
