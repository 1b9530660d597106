"""Results as CSV and as one self-contained HTML page."""
