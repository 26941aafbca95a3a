description: A falling temperature on Mixup images, for a student within 3 M parameters and 15 ms.
tasks: [classification]
task_weight: 0.1  # alpha 0.9: the teacher counts nine times as much as the labels
terms:
  - loss: kd
    weight: 0.9
    temperature: {schedule: step, start: 4, end: 2}  # soft for the first half, then sharper
settings:
  augmentation: {mixup: 0.4}  # the teacher scores the mixed image itself
