"""The run folder, local or in a bucket, and pretrained weights."""
