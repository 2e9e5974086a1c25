"""Tables and figures, rendered into one HTML file."""
