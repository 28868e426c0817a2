"""Models whose tables are served from elsewhere: loading them, and the modules that read a table."""
