# Different envs in one run, each with its own seed, variables, resources and config.
global:
  seed: 0
  step_timeout: 10

environments:
  - id: cartpole
    env: CartPole-v1
    count: 256
    envs_per_sandbox: 128
    episodes: 2048

  - id: lake
    env: FrozenLake-v1
    count: 8
    seed: 1000
    episodes: 200
    config: {map_name: 8x8, is_slippery: false}

  - id: pendulum
    env: Pendulum-v1
    count: 4
    memory_mb: 256
    env_vars: {TZ: UTC}
