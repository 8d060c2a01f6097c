"""Methods that adapt a pretrained vision transformer, whose own weights stay frozen."""
