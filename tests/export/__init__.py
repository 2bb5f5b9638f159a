"""Plain files for serving: `export` and `Publish`."""
