description: A detector of any family teaches through its final boxes, on labelled and unlabelled images.
tasks: [detection]
terms:
  - {loss: box_kd, weight: 1, confidence: 0.7}  # boxes that the teacher is less sure of are left out
