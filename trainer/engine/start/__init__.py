"""How a job starts: as a new run, a resumed run, a warm start or an increment."""
