"""Turns keywords, the environment and a config file into Settings."""
