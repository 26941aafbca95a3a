description: Channel-wise distillation (Shu et al. 2021); each class is a distribution over positions.
tasks: [segmentation]
terms:
  - {loss: cwd, weight: 3, temperature: 4}  # on the logits; for features add layers: [decoder], weight 50
