"""What the user sees: console, run files and the HTML report."""
