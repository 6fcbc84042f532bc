# Predicts clicks with FinalMLP, which fuses two gated MLPs.
#   shardvec train finalmlp data.train=a.csv data.valid=b.csv data.label=click run_dir=runs/ctr
data:
  min_count: 2
  transform: buckets
model:
  kind: finalmlp
  dim: 16
  hidden: [256, 128]
  second_hidden: [128]
  heads: 4
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
