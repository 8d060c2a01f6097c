"""Other people's weights, as our parameters."""
