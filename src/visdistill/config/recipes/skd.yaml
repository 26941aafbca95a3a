description: Structured knowledge distillation (Liu et al. 2019) by pixels, pairs of places and a critic.
tasks: [segmentation]
terms:
  - {loss: pixel_kd, weight: 1, temperature: 1}
  - {loss: pairwise, weight: 10, layers: [decoder], window: 2}  # which places look alike
  - {loss: holistic, weight: 0.001}                             # adversarial: its value need not fall
