# Trains word vectors with character n-grams, which also give vectors to unknown words.
#   shardvec train fasttext data.train=corpus.txt run_dir=runs/words
data:
  min_count: 5
  sample: 1.0e-4
model:
  kind: fasttext
  dim: 128
  window: 5
  negatives: 5
  noise_power: 0.5
train:
  epochs: 5
  lr: 0.05
