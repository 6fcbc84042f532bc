# Predicts clicks with DLRM, an MLP on the dot products of all pairs of fields.
#   shardvec train dlrm data.train=a.csv data.valid=b.csv data.label=click run_dir=runs/ctr
data:
  min_count: 2
  transform: log
model:
  kind: dlrm
  dim: 16
  bottom: [64]
  hidden: [256, 128]
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
