"""Source, protocol, view, batches. Nothing here touches a JAX device, so workers may import it."""
