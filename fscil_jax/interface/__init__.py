"""What a method, a head and a stage of training are."""
