description: Correlations in place of exact probabilities (Huang et al. 2022), for a much stronger teacher.
tasks: [classification, segmentation]
terms:
  - {loss: dist, weight: 2, temperature: 1}  # along the classes of a row, and along the rows of a class
