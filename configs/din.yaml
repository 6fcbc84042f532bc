# Predicts clicks with DIN, in which the candidate item attends over the user's history.
#   shardvec train din data.train=a.csv data.valid=b.csv data.label=click run_dir=runs/ctr \
#     model.history=past model.candidate=item data.features.past.table=item
data:
  min_count: 2
  transform: buckets
model:
  kind: din
  dim: 16
  hidden: [256, 128]
  history_length: 50
train:
  lr: 0.05
  dense_lr: 0.003
  l2: 1
