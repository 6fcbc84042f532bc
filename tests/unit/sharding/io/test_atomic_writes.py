"""An atomic write changes the contents of its destination, but not its type or its permissions."""

import os
import stat
import threading

from shardvec.sharding.io.files import write_text_atomically


def test_write_follows_a_symlink_and_preserves_permissions(tmp_path):
    target = tmp_path / "target"
    target.touch(mode=0o600)
    link = tmp_path / "link"
    link.symlink_to(target)

    write_text_atomically(link, "new")

    assert link.is_symlink()
    assert target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_write_streams_into_a_named_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)

    writer = threading.Thread(target=write_text_atomically, args=(pipe, "piped"))
    writer.start()
    text = pipe.read_text()
    writer.join()

    assert text == "piped"
    assert pipe.is_fifo()
