description: A detector of any family teaches through its final boxes, on labelled and unlabelled images.
tasks: [detection]
terms:
  - {loss: box_kd, weight: 1, confidence: 0.5}  # less sure boxes are left out; raise it for a DETR
