# Trains word vectors with the skip-gram model and negative sampling.
#   shardvec train sgns data.train=corpus.txt run_dir=runs/words
data:
  min_count: 5
  sample: 1.0e-4
model:
  kind: sgns
  dim: 128
  window: 5
  negatives: 5
train:
  epochs: 5
  lr: 0.05
