description: Hints at three stages, the head's class logits and IoU-weighted regions, for a light detector.
tasks: [detection]
inherit: true     # start from the teacher's neck and head where their shapes allow
task_weight: 0.4  # against 0.6 for the features
terms:
  - {loss: multi_hint, weight: 0.6, layers: [shallow, middle, last], weights: [1, 4, 8], normalize: per_pixel}
  - {loss: head_kd, weight: 1, temperature: 2}
  - {loss: roi_kd, weight: 1, temperature: 2}  # both heads score the teacher's proposals
