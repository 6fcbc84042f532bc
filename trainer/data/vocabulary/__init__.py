"""Construction and incremental update of vocabularies, on all ranks and in bounded memory."""
