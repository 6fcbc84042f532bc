# Predicts several labels with a multi-gate mixture of experts (MMoE).
#   shardvec train mmoe data.train=a.csv data.valid=b.csv data.label=[click,like] run_dir=runs/rank
data:
  min_count: 2
  transform: buckets
model:
  kind: mmoe
  dim: 16
  hidden: [128, 64]
  experts: 4
  tower: [32]
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
