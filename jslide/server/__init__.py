"""The HTTP server of `jslide serve`."""
