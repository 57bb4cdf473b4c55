"""`Session`, and what its anchors connect to."""
