"""What every other package uses: errors, paths, seeds, options and the registry."""
