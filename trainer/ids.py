"""The uint32 format of ids in prepared data.

The low 31 bits are the id. In a text corpus, the top bit marks the first word of a line.
"""

import numpy as np

LINE_START_FLAG = np.uint32(1 << 31)
ID_MASK = np.uint32(LINE_START_FLAG - 1)

# The largest vocabulary. The ids above it are reserved for a table's special and spare rows.
MAX_KEYS = 2**31 - 2**16
