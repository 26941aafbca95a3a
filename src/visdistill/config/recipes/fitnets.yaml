description: One hint in the middle of the network (Romero et al. 2015), beside the softened logits.
tasks: [classification, segmentation]
terms:
  - {loss: hint, weight: 1, layers: [middle], normalize: per_pixel}  # normalised, so the weight suits any pair
  - {loss: kd, weight: 1, temperature: 4}
