"""Discovery of input files, and readers for rows, text and word vectors."""
