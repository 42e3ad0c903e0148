defaults:
  - _self_
  - attention: flash
  - data: digits
  - model: unet_letters
  - task: diffusion
  - trainer: auto
  - experiment: null
  - override hydra/job_logging: stdout

seed: 0
output_dir: outputs/${oc.env:FA_TRAIN_RUN,${now:%Y-%m-%d_%H-%M-%S}}
ckpt_path: null # a checkpoint, an earlier run's folder, or "last": the newest in output_dir, if there is one

data:
  batch_size: 32 # per process
  num_workers: 0
  validation_size: 128 # examples held out, at most a tenth of the data

trainer: # arguments of lightning.Trainer; add others as +trainer.NAME=VALUE
  max_steps: 600
  max_time: null # DD:HH:MM:SS
  precision: 32-true # or bf16-mixed, 16-mixed
  gradient_clip_val: 1.0
  accumulate_grad_batches: 1
  log_every_n_steps: 50
  num_nodes: 1

optimizer: # AdamW
  lr: null # null lets the model choose: small for a wide one, tiny for a pretrained one
  betas: [0.9, 0.99]
  weight_decay: 0.0
  warmup_steps: 30
  decay_steps: null # the step at which a cosine brings the rate to zero; null keeps it constant

lora: # train low-rank adapters, and freeze the rest of a pretrained model
  rank: null # such as 16; null trains all weights
  alpha: null # the adapters are scaled by alpha / rank; null is the rank
  dropout: 0.0
  target_modules: null # ends of layer names; null is [to_q, to_k, to_v, to_out.0]

ema:
  decay: 0.999 # null keeps no average

gradient_checkpointing: false
compile: false
matmul_precision: highest # high lets linear layers use TF32

checkpoint:
  every_n_steps: 500
  keep: ${oc.select:inherited.keep,2} # a resumed run's own, else 2; null keeps all

evaluation: # validation loss and a picture of samples, also after the last step
  every_n_steps: 1000

audit: # compare each attention layer with float64
  every_n_steps: null

hydra: # the trainer writes the run's folder itself, from one process and only once the input is known to be good
  output_subdir: null
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${output_dir}
    subdir: .
  help:
    app_name: fa-train
    header: Train a model on fa-modules attention. Choose with GROUP=OPTION and set with KEY=VALUE.
