"""The heads that go with any method."""
