"""Many runs: grids and searches, in one process, side by side or on Slurm."""
