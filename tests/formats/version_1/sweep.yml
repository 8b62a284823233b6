preset: quick
stages: 01-05,08
settings: {data: digits, width: 16, epochs: 8, batch_size: 32, learning_rate: 0.01, baselines: fast, contest_sets: five}
grid: {seed: [1, 2]}
