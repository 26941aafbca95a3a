description: The default for classification; the labels and the teacher's softened answer in equal parts.
tasks: [classification]
task_weight: 0.5
terms:
  - {loss: kd, weight: 0.5, temperature: 2}
