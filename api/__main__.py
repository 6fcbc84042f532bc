"""The entry point of `python -m shardvec`, through which torchrun and the API start commands."""

from shardvec.launch.cli import main

if __name__ == "__main__":
    main()
