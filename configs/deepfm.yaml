# Predicts clicks with DeepFM, which combines a factorization machine with an MLP.
#   shardvec train deepfm data.train=a.csv data.valid=b.csv data.label=click run_dir=runs/ctr
data:
  min_count: 2
  transform: buckets
model:
  kind: deepfm
  dim: 16
  hidden: [256, 128]
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
