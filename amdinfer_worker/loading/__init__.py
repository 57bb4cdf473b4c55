"""What the bundled workers read as they load: files, parameters and optional libraries."""
