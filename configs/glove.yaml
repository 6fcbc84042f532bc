# Trains word vectors with GloVe. The defaults are those of Stanford's demo.
#   shardvec train glove data.train=corpus.txt run_dir=runs/words
data:
  min_count: 5
model:
  kind: glove
  dim: 50
  window: 15
  x_max: 10
  alpha: 0.75
train:
  epochs: 15
  lr: 0.05
