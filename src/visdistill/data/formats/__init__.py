"""One reader a format. Each has `read(folder, task)`, which gives a draft, or `None` for other files."""
