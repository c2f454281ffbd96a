"""Text, HTML and plots of results. The statistics are computed in `inference`."""
