"""Places that keep pages across restarts."""
