"""Images, video and class names, for the bundled workers and the command line."""
