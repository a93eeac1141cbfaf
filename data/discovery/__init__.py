"""From paths to slides: walk.py lists the files, ids.py reads their names, and slides.py makes slides of them."""
