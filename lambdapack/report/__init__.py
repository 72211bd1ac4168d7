"""Graph drawings, run time predictions and traces."""
