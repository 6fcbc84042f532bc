"""Training of word models: skip-gram, CBOW, fastText and GloVe.

These models bypass autograd. In each step a rank pulls the rows that it needs, trains them with a
fused kernel, and pushes the deltas to their owners.

A row is identified in three ways:

- Its *id* is its index in a logical table, such as `words` or `contexts`.
- Its *address* is its index among the rows of all tables on all ranks.
- Its *slot* is its index among the rows that one kernel call can access.

A *frequency* is an expected number of occurrences per token of text before subsampling.
"""
