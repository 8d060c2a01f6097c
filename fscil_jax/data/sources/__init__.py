"""Reading labelled images as people keep them."""
