# python -m examples.ppo_cli fit --config examples/ppo.yaml --model.eval_num_episodes=64
seed_everything: 0
model:
  env_id: Pendulum-v1
  total_env_steps: 200_000
  gamma: 0.9
  learning_rate: 1e-3
  eval_every_n_steps: 20_000
  eval_num_episodes: 32
trainer:
  accelerator: cpu
  max_epochs: 1
  log_every_n_steps: 1
  default_root_dir: runs
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: eval/avg_reward
        mode: max
        save_last: true
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: eval/avg_reward
        mode: max
        patience: 5
