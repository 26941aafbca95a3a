description: "`structured` for imagery with a near-infrared band, which some student channels learn to follow."
tasks: [segmentation]
terms:
  - {loss: l2_ssim, weight: 1, layers: [shallow]}
  - {loss: csn_kl, weight: 2, layers: [aspp], preset: remote_sensing}  # more weight on the finest scale
  - {loss: sinkhorn_attention, weight: 0.5, layers: [attention]}
  - {loss: nir, weight: 0.3, band: nir}  # works for a student that sees only red, green and blue, too
loss_aware: true
settings:
  augmentation: {overhead: true, affine: 0.3, colour: 0.3, colour_strength: 0.2, cutout: 0.3}
