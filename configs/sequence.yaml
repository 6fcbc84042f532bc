# Predicts the next item of a list, or the next word of a text. It has no other features, so it
# rejects `data.text`, `data.categorical` and `data.numeric`.
#   shardvec train sequence data.train=a.parquet data.column=history data.split.valid=0.1 run_dir=runs/next
data:
  min_count: 1
  transform: standard
model:
  kind: sequence
  dim: 64
  init_range: 0.04
  encoder: transformer
  layers: 2
  length: 50
  negatives: 1024
  positions: recency
train:
  lr: 0.08
  dense_lr: 0.002
  schedule: linear
