"""Pure array maths. Shapes: B images, n patches, C classes, N primitives, d channels."""
