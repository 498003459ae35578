"""Files in and out. Nothing else in the package touches the disk."""
