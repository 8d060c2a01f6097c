"""A backbone, a method and a head, with their parameters."""
