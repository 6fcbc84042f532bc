# Predicts clicks with DCNv2, which combines a cross network with an MLP.
#   shardvec train dcnv2 data.train=a.csv data.valid=b.csv data.label=click run_dir=runs/ctr
data:
  min_count: 2
  transform: buckets
model:
  kind: dcnv2
  dim: 16
  hidden: [256, 128]
  cross_layers: 2
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
