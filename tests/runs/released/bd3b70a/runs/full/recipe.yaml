version: 1
model: example/llama
data: /content/data
batch_size: 4
steps: 4
lr: 0.01
sample_share: 0.0
