# Predicts several labels with progressive layered extraction (PLE).
#   shardvec train ple data.train=a.csv data.valid=b.csv data.label=[click,like] run_dir=runs/rank
data:
  min_count: 2
  transform: buckets
model:
  kind: ple
  dim: 16
  hidden: [64]
  experts: 2
  own_experts: 1
  levels: 2
  tower: [32]
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
