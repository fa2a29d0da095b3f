"""Normalize's last passes, which reduce the work without changing the results."""
