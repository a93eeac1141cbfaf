"""The training loop and what surrounds it: devices, run folders, the terminal and HTML pages."""
