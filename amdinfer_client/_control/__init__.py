"""Talks to the supervisor, and runs one for a script that wants its own server."""
