"""One session's training and testing, for any method, on any devices."""
