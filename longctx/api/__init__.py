"""The Python API, one file a command."""
