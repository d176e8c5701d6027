"""The HTTP server: one module or folder for each dialect, over a shared base."""
