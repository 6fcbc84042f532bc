"""The `shardvec` program on a slow disk: rank 1 waits `DELAY_SECONDS` in every save."""

import os
import runpy
import time

from shardvec.sharding.checkpoint import writer

DELAY_SECONDS = 14


def main():
    assign_rows_to_files = writer._assign_rows_to_files

    def assign_rows_after_delay(shards):
        if os.environ["RANK"] == "1":
            time.sleep(DELAY_SECONDS)
        return assign_rows_to_files(shards)

    writer._assign_rows_to_files = assign_rows_after_delay
    runpy.run_module("shardvec", run_name="__main__")


if __name__ == "__main__":
    main()
