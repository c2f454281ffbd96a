"""Compiled functions and their settings, devices, padding, threads and progress bars."""
