"""Distils one plain module into another in an ordinary PyTorch loop. The five marked lines do it."""

import torch
from torchvision.models import mobilenet_v3_small, resnet18

from visdistill import KD, Distiller, Hint  # 1

# Stand-ins: load your trained teacher and your own batches here.
torch.manual_seed(0)
student, teacher = mobilenet_v3_small(num_classes=10), resnet18(num_classes=10)
loader = [(torch.randn(4, 3, 64, 64), torch.randint(10, (4,)))] * 4

distiller = Distiller(student, teacher, [KD(temperature=4), Hint("middle")], example=loader[0][0])  # 2
optimizer = torch.optim.AdamW(distiller.parameters(), lr=1e-3)  # 3

for images, labels in loader:
    step = distiller(images, labels)  # 4
    optimizer.zero_grad()
    step.loss.backward()
    optimizer.step()
    distiller.advance()  # 5
    print({name: round(value.item(), 3) for name, value in step.terms.items()})
