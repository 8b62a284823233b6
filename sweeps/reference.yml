# The reference sweep, at full training size. Seed 0 is left out: it is the reference run's, on which
# our readings of the paper were chosen.
stages: 01-06,08,10
settings:
  rotation_size: 10000
  baselines: fast
  contest_sets: five
  evasion_size: 0
grid:
  - name: cnn-1024
    seed: [1, 2, 3, 4, 5]
  - name: cnn-128
    width: 128
    seed: [1, 2, 3]
  - name: mlp
    network: mlp
    seed: [1, 2, 3]
  - name: cnn-tanh
    activation: tanh
    seed: [1, 2, 3]
  - name: cnn-1024
    data: digits
    epochs: 40  # with 1,078 training images, an epoch is only 9 steps
    seed: [1, 2, 3]
