description: The default for segmentation; logits only, so the teacher runs once for each image.
tasks: [segmentation]
terms:
  - {loss: pixel_kd, weight: 1, temperature: 2}  # each pixel's class probabilities
  - {loss: dist, weight: 1}                      # their correlations, which gives rare classes a say
