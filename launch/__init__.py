"""The command line, and the launchers that start ranks on one host or under Slurm."""
