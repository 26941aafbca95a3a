from visdistill.structures import TaskName
from visdistill.tasks.classification import Classification
from visdistill.tasks.detection import Detection
from visdistill.tasks.segmentation import Segmentation
from visdistill.tasks.task import Task

TASKS: dict[TaskName, Task] = {task.name: task for task in (Classification(), Segmentation(), Detection())}
