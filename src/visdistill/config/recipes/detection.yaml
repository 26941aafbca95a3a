description: The default for detection.
tasks: [detection]
inherit: true
terms:
  - {loss: pkd, layers: [pyramid], weight: 3}
