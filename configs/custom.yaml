# Predicts clicks with your own `nn.Module`, which `model.module` names.
#   shardvec train custom data.train=a.csv data.valid=b.csv data.label=click run_dir=runs/ctr \
#     model.module=my_model.py:MyModel
data:
  min_count: 2
  transform: buckets
model:
  kind: custom
  dim: 16
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
