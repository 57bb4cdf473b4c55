"""Times a served model on each transport, for `amdinfer bench`."""
