"""The fallback solves for a fit that does not end at a regular maximum."""
