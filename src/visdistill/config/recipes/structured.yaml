description: Shallow features, ASPP branches and attention aligned, with loss-aware weights.
tasks: [segmentation]
terms:
  - {loss: l2_ssim, weight: 1, layers: [shallow]}               # edges and texture
  - {loss: csn_kl, weight: 2, layers: [aspp]}                   # context at several scales
  - {loss: sinkhorn_attention, weight: 0.5, layers: [attention]}  # which places belong together
loss_aware: true  # leans on l2_ssim while it stays high, and eases the labels while they do
settings:
  # Dual-path: both networks share the geometry; only the student gets the colour changes and the cut-out.
  augmentation: {affine: 0.3, colour: 0.3, colour_strength: 0.2, cutout: 0.3}
