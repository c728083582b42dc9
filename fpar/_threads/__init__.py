"""The back end whose lanes are threads of this process."""
