# Classifies texts. The input is a table, or lines with fastText's `__label__` prefixes.
#   shardvec train classifier data.train=a.csv data.valid=b.csv data.label=topic data.text=body run_dir=runs/topics
data:
  min_count: 1
  lowercase: true
  transform: standard
  word_ngrams: 2
  char_ngrams: auto
model:
  kind: classifier
  dim: 32
train:
  epochs: 5
  lr: 0.1
  schedule: linear
