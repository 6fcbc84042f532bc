# Trains a retrieval model on pairs of a user and an item, or of a query and a document.
#   shardvec train two_tower data.train=a.csv data.valid=b.csv data.user=user data.item=item run_dir=runs/towers
data:
  min_count: 1
  lowercase: true
  transform: buckets
model:
  kind: two_tower
  dim: 64
  temperature: 0.12
  negative_weight: 1.22
  item_dropout: 0.2
  negatives: 256
train:
  lr: 0.02
  dense_lr: 0.001
