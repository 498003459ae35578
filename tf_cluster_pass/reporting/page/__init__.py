"""The Report as one self-contained web page."""
