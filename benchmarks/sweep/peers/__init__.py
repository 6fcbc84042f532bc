"""The sweep's peers. They run without Shardvec, and some under another Python interpreter.

Each module's `JOBS` maps a job's name to a function. The function takes the contents of `job.json`
as nested namespaces, and returns a result that can be serialized as JSON. That file has:

    config: Shardvec's config for the same model and data.
    held_out: The path of the held-out file.
    query_key: The key whose neighbors are searched.
    peer_directory: Stanford's GloVe programs or FuxiCTR's checkout, if the peer needs either.

A peer's jobs pass its trained model to each other as files in the working directory.
"""
