"""The methods that keep training the backbone after the base session."""
