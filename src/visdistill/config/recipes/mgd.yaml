description: Masked generative distillation (Yang et al. 2022); a masked student rebuilds the teacher's map.
tasks: [segmentation]
terms:
  # The loss is a sum, so it grows with the crop: this weight is for about 512x512.
  - {loss: mgd, weight: 2.0e-5, lam: 0.75, layers: [decoder]}
